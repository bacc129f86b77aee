import inspect
import json

import pytest
import torch

from tests.support.counting import counting
from tests.support.process import run_script
from torch_tpu import _C, runtime
from torch_tpu.runtime.pjrt_runtime import PjrtRuntime


@pytest.fixture
def debug_nans(monkeypatch):
    """The runtime that the setting gives, over the client that is open already."""
    torch.tpu.init()
    torch.tpu.synchronize()
    monkeypatch.setenv("TORCH_TPU_DEBUG_NANS", "1")
    with runtime.replaced_by(PjrtRuntime(runtime.current().client)):
        yield
        torch.tpu.synchronize()
    _C.observe_ops(False)


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


def complaint():
    with pytest.raises(FloatingPointError) as raised:
        torch.tpu.synchronize()
    return str(raised.value)


def test_the_first_op_whose_nan_matters_is_named(debug_nans):
    x = torch.tensor([1.0, -1.0]).to("tpu")
    x = torch.where(x > 0, x.sqrt(), x)  # This NaN goes nowhere.
    line = next_line()
    x.mul_(2).log_()
    x = (x.exp() + 1).sqrt()
    assert complaint() == f"aten::log(float32[2]) made a NaN, at {line}."
    assert x.isnan().tolist() == [False, True]


def test_a_nan_of_the_backward_pass_names_the_forward_line(debug_nans):
    x = torch.zeros(3).to("tpu").requires_grad_()
    line = next_line()
    root = x.sqrt()
    torch.ones(2, device="tpu").cos()
    (root * 0).sum().backward()
    message = complaint()
    assert message.startswith("aten::div") and f"SqrtBackward0, the backward pass of the op at {line}" in message


def test_a_nan_from_the_host_is_told_apart(debug_nans):
    _kept = torch.tensor([torch.nan]).to("tpu").sin().cos()
    assert complaint().startswith("aten::sin(float32[1]) read a NaN from the host")


def test_steps_stay_fused_until_one_goes_wrong(debug_nans):
    weight = torch.ones(4).to("tpu").requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=0.1)

    def step(shift):
        (weight + torch.rand(4, device="tpu") + shift).log().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(1.0)
    with counting() as counts:
        step(2.0)
    assert (counts["executions"], counts["compiles"]) == (1, 0)
    with pytest.raises(FloatingPointError, match=r"aten::\w+\(.*\) made a NaN, at .*debugging_test.py"):
        step(torch.nan)


def test_the_setting_starts_it():
    script = "import torch, torch_tpu\n(-torch.ones(1, device='tpu')).log().item()"
    error = run_script(script, check=False, TORCH_TPU_DEBUG_NANS=1).stderr
    assert "FloatingPointError: aten::log(float32[1]) made a NaN" in error and "script.py:2" in error


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected in")
def test_detect_anomaly_names_the_function_and_stops_compiling():
    def step(depth, x):
        with torch.autograd.detect_anomaly():
            y = x
            for _ in range(depth):
                y = y.tanh()
            (y.sqrt() * 0).sum().backward()
        x.grad = None

    x = torch.ones(3).to("tpu").requires_grad_()
    step(3, x)
    with counting() as again:
        step(3, x)
    with counting() as deeper:
        step(20, x)
    assert again["compiles"] == 0 and deeper["compiles"] == 1  # The forward pass.
    with pytest.raises(RuntimeError, match="SqrtBackward0.*returned nan"):
        step(3, torch.zeros(3).to("tpu").requires_grad_())


def test_the_profiler_shows_the_runtime(tmp_path):
    torch.tpu.synchronize()
    with torch.profiler.profile() as profile:
        for _ in range(2):
            torch.ones(37).to("tpu").erf().cpu()
    counts = {row.key: row.count for row in profile.key_averages() if row.key.startswith("tpu::")}
    expected = {"compile": 1, "launch": 2, "wait": 2, "copy_from_host": 2, "copy_to_host": 2}
    assert counts == {f"tpu::{name}": count for name, count in expected.items()}
    assert "tpu::launch" in profile.key_averages().table()
    profile.export_chrome_trace(str(path := tmp_path / "trace.json"))
    assert set(counts) <= {event["name"] for event in json.loads(path.read_text())["traceEvents"]}


def test_the_xla_trace_names_aten_ops(tmp_path):
    x = torch.ones(64, 64).to("tpu")
    with torch.tpu.profiler.trace(tmp_path / "logs"):
        _kept = (x @ x).erfc()
        with pytest.raises(RuntimeError, match="one at a time"), torch.tpu.profiler.trace(tmp_path):
            pass
    (trace,) = tmp_path.glob("logs/plugins/profile/*/*.xplane.pb")
    assert b"aten.mm" in trace.read_bytes() and b"aten.erfc" in trace.read_bytes()
