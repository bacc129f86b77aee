"""`torch.tpu` and `torch.accelerator`."""

import pytest
import torch

import torch_tpu  # noqa: F401


def test_it_is_the_accelerator():
    assert torch.accelerator.is_available() and torch.accelerator.current_accelerator().type == "tpu"
    assert torch.accelerator.device_count() == torch.tpu.device_count()
    assert torch.get_device_module("tpu") is torch.tpu
    assert torch.ones(1).tpu().is_tpu
    assert torch.tpu.get_device_properties(0).total_memory > 0 and "TPU" in torch.tpu.get_device_name()


@pytest.mark.skipif(torch.tpu.device_count() < 2, reason="needs two devices")
def test_the_current_device_decides_what_tpu_means():
    with torch.tpu.device(1):
        x = torch.ones(2, device="tpu", requires_grad=True)
        assert torch.accelerator.current_device_index() == torch.tpu.current_device() == 1
    (x * torch.arange(2.0, device="tpu:1")).sum().backward()
    assert (x.grad.device.index, x.grad.tolist()) == (1, [0, 1])
    assert torch.ones(1, device="tpu").device.index == 0


@pytest.mark.parametrize(
    "use",
    [
        lambda: torch.ones(1, device="tpu:9"),
        lambda: torch.ones(1).to("tpu:9"),
        lambda: torch.tpu.set_device(9),
        lambda: torch.tpu.synchronize("tpu:9"),
        lambda: torch.Generator("tpu:9"),
    ],
)
def test_an_index_out_of_range_is_named(use):
    with pytest.raises(RuntimeError, match="tpu:9 does not exist"):
        use()
    assert torch.ones(1, device="tpu").item() == 1


def test_streams_and_events_order_work():
    side, start, end = torch.tpu.Stream(), torch.tpu.Event(enable_timing=True), torch.tpu.Event(enable_timing=True)
    start.record()
    with torch.tpu.stream(side):
        assert torch.tpu.current_stream() == side
        x = torch.ones(3, device="tpu") * 2
        x.record_stream(side)
    torch.tpu.current_stream().wait_stream(side)
    executions = torch.tpu.metrics()["executions"]
    end.record()
    assert torch.tpu.metrics()["executions"] == executions + 1
    assert torch.tpu.current_stream() == torch.tpu.default_stream()
    assert end.query() and start.elapsed_time(end) >= 0 and x.tolist() == [2, 2, 2]


def test_memory_follows_the_tensors_that_exist():
    before = torch.tpu.memory_allocated()
    torch.tpu.reset_peak_memory_stats()
    x = torch.ones(1000).to("tpu")
    view = x[10:]
    del x
    assert torch.tpu.memory_allocated() == before + 4000
    del view
    torch.tpu.empty_cache()
    assert torch.tpu.memory_allocated() == before
    assert torch.tpu.max_memory_allocated() >= before + 4000


def test_a_mode_must_be_one_of_the_enum():
    with pytest.raises(TypeError, match="torch.tpu.EagerMode.DEFER_NEVER"):
        torch.tpu.set_eager_mode("never")
