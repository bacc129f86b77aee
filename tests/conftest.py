"""Every test forbids the CPU fallback, and none touches the user's compile cache or the cloud's metadata service."""

import importlib.util
import os

import pytest

from _torch_tpu_chips import find_chips

if not find_chips():
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    os.environ.setdefault("TORCH_TPU_PLATFORM", "cpu")
elif not os.environ.get("TPU_SKIP_MDS_QUERY"):  # Bazel can empty a variable, but not unset it.
    os.environ.pop("TPU_SKIP_MDS_QUERY", None)
os.environ.setdefault("TORCH_TPU_FALLBACK", "error")
os.environ.setdefault("TORCH_TPU_CACHE_DIR", "")
os.environ.setdefault("TORCH_TPU_CPU_DEVICES", "2")
if "TORCH_TPU_VERIFY_TARGET" not in os.environ:
    # LLVM's passes are most of a small test's time. The tests of whole models turn them back on.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption("--require-libtpu", action="store_true", help="fail, not skip, what needs a missing libtpu")
    parser.addoption("--opinfo-seed", default="0", help="chooses the share of OpInfo that runs; CI gives the commit")


def pytest_runtest_setup(item):
    needs_libtpu = item.get_closest_marker("libtpu") or os.environ.get("TORCH_TPU_VERIFY_TARGET")
    if needs_libtpu and not item.config.getoption("require_libtpu") and not importlib.util.find_spec("libtpu"):
        pytest.skip("libtpu is not installed, so nothing was compiled for a TPU")


@pytest.fixture(params=["DEFER_AND_FUSE", "DEFER_NEVER", "DEFER_NEVER_AND_LAUNCH_BLOCKING"])
def eager_mode(request):
    """Runs the test in each eager mode."""
    import torch

    import torch_tpu  # noqa: F401

    with torch.tpu.eager_mode(torch.tpu.EagerMode[request.param]):
        yield torch.tpu.EagerMode[request.param]
