"""Importing, starting, forking and exiting: each needs a process of its own."""

import importlib.util
import re
from pathlib import Path

import pytest

from _torch_tpu_autoload import find_chips
from tests.support.process import run_script
from torch_tpu import _settings

emulated = pytest.mark.skipif(bool(find_chips()), reason="needs a machine without chips")

TRAINING_STEP = """
    import torch, torch_tpu
    x = torch.eye(3).to("tpu").requires_grad_()
    (x @ x).relu()[[0, 1, 2]].sum().backward()
    x.grad[1].mul_(1.0)
    print(x.grad.sum().item(), torch.tpu.get_device_properties().platform)
"""


@emulated
def test_loading_is_light_and_the_emulator_says_so_once_and_leaves_jax_alone():
    script = """
        import sys, torch
        torch.manual_seed(5)
        import torch_tpu
        assert torch.tpu.initial_seed() == 5
        torch.ones(1, requires_grad=True).sum().backward()
        assert torch.tpu.device_count() == 3 and not torch.tpu.is_initialized()
        assert not {"jax", "jaxlib", "torch._dynamo", "sympy"} & set(sys.modules)
        assert not {"accelerate", "lightning", "safetensors", "transformers"} & set(sys.modules)

        x = torch.ones(2, dtype=torch.float64, device="tpu:2", requires_grad=True)
        x.sum().backward()
        assert x.grad.tolist() == [1, 1] and torch.tpu.is_initialized()
        import jax
        assert not jax.config.jax_enable_x64 and not jax._src.xla_bridge.backends_are_initialized()
        torch.compiler.set_default_backend("eager")
        torch.compile(lambda x: x + 1)(x)
        assert torch.compiler.get_default_backend() == "eager"
    """
    result = run_script(script, TORCH_TPU_PLATFORM=None, TORCH_TPU_CPU_DEVICES=3)
    assert result.stdout == "" and result.stderr.count("as an emulator") == 1


def test_a_pjrt_plugin_runs_by_its_path():
    (folder,) = importlib.util.find_spec("xla_plugins.xla_cpu_pjrt").submodule_search_locations
    assert run_script(TRAINING_STEP, TORCH_TPU_PLATFORM=Path(folder, "xla_cpu_pjrt.so")).stdout == "6.0 pjrt\n"


@emulated
@pytest.mark.parametrize(
    ("platform", "message"),
    [("/no/such/plugin.so", "a PJRT plugin file that exists"), (__file__, "not a PJRT plugin"), ("tpu", "no TPU chip")],
    ids=["missing", "no plugin", "no chip"],
)
def test_a_platform_that_cannot_start_is_an_error(platform, message):
    result = run_script(TRAINING_STEP, check=False, TORCH_TPU_PLATFORM=platform)
    assert result.returncode == 1 and message in result.stderr


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("TORCH_TPU_FALLBACK", "never", "one of warn, error"),
        ("TORCH_TPU_VERIFY_TARGET", "v9", "one of v5e, v5p, v6e, tpu7x"),
        ("TORCH_TPU_CPU_DEVICES", "0", "from 1 to 64"),
        ("TORCH_TPU_CPU_DEVICES", "two", "from 1 to 64"),
        ("TORCH_TPU_CACHE_SIZE", "-1", "such as 500M"),
        ("TORCH_TPU_DUMP_DIR", __file__, "a folder"),
        ("TORCH_TPU_LAUNCH_BLOCKING", "yes", "one of 0, 1"),
    ],
)
def test_a_bad_setting_lists_the_good_ones(monkeypatch, name, value, expected):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name}={re.escape(repr(value))}.*{expected}"):
        _settings.validate()


def test_another_torch_is_refused_before_the_extension_loads():
    script = """
        import sys, torch
        torch.__version__ = "2.14.1"
        try:
            import torch_tpu
        except ImportError as error:
            print(error, "torch_tpu._C" in sys.modules)
    """
    output = run_script(script, TORCH_DEVICE_BACKEND_AUTOLOAD=0).stdout
    assert "torch 2.14.1 is installed" in output and output.endswith("torch==2.13.0`. False\n")


def test_chips_are_found_on_the_pci_bus(tmp_path):
    for slot, ids in enumerate(
        [("0x1ae0", "0x006f"), ("0x1ae0", "0x0042"), ("0x8086", "0x006f"), ("0x1ae0", "0x006f")]
    ):
        (tmp_path / str(slot)).mkdir()
        for name, value in zip(("vendor", "device"), ids, strict=True):
            (tmp_path / str(slot) / name).write_text(value + "\n")
    assert find_chips(str(tmp_path)) == ["v6e", "v6e"]


def test_a_forked_child_gets_an_error_and_the_parent_exits_with_work_pending():
    script = """
        import atexit, os, sys, torch, torch_tpu
        x = torch.ones(500, 500, device="tpu")
        x.sum().item()
        if os.fork() == 0:
            for use in (lambda: x + 1, x.cpu, lambda: torch.ones(1, device="tpu")):
                try:
                    use()
                except RuntimeError as error:
                    print("spawn" in str(error))
            sys.stdout.flush()
            os._exit(0)
        os.wait()
        atexit.register(lambda: print((x[0, :2] * 3).tolist()))
        with torch.tpu.eager_mode(torch.tpu.EagerMode.DEFER_NEVER):
            running = x @ x @ x
        pending = running + 1
    """
    assert run_script(script).stdout == "True\nTrue\nTrue\n[3.0, 3.0]\n"
