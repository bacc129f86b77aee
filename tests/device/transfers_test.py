"""Moving tensors to and from the device, and saving them."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.support.counting import counting
from tests.support.parity import assert_close, assert_matches_cpu
from tests.support.process import run_script

NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128 float8_e4m3fn"


@pytest.mark.parametrize("dtype", [getattr(torch, name) for name in NAMES.split()], ids=str)
def test_round_trip_keeps_every_dtype_and_compiles_nothing(dtype):
    x = torch.arange(6.0).view(2, 3).to(dtype).t()
    with counting() as counts:
        there = x.to("tpu")
        assert (there.dtype, there.stride(), there.tolist()) == (dtype, x.stride(), x.tolist())
        assert there[2, 1].item() == x[2, 1].item()
    assert counts["compiles"] == 0


def test_a_dtype_that_xla_lacks_is_named():
    with pytest.raises(TypeError, match="has no torch.complex32"):
        torch.zeros(2, dtype=torch.complex32).to("tpu")


@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_copy_is_a_snapshot(non_blocking):
    host = torch.ones(1 << 18).pin_memory()
    there = host.to("tpu", non_blocking=non_blocking)
    host.zero_()
    back = there.to("cpu", non_blocking=non_blocking)
    there.add_(1)
    back[0] = 5
    assert host.is_pinned() and not torch.ones(1).is_pinned()
    assert (there.sum().item(), back.sum().item()) == (2 << 18, (1 << 18) + 4)


def test_copies_convert_broadcast_and_follow_strides():
    def program(x):
        x[:, ::2].copy_(torch.tensor([7, 8]))
        x[0].copy_(torch.arange(8.0, dtype=torch.float64)[::2])
        return x, torch.zeros(2, 4, 3, dtype=torch.int32).transpose(1, 2).copy_(x)

    assert_matches_cpu(program, torch.zeros(3, 4), on_cpu=[1])


def test_a_small_view_of_a_large_tensor():
    assert_matches_cpu(lambda x: (x[5, 7:9].cpu(), x[9, 9].item()), torch.randn(300, 300), on_cpu=[0])


def test_printing_matches_the_cpu():
    x = torch.tensor([[1.5, float("nan")], [-3, 1e-3]])
    assert str(x.to("tpu")) == str(x)[:-1] + ", device='tpu:0')"


@pytest.mark.skipif(torch.tpu.device_count() < 2, reason="needs two devices")
def test_copies_between_devices():
    x = torch.arange(6.0, dtype=torch.float64).to("tpu:0") * 2
    moved = x[1:].to("tpu:1")
    x.zero_()
    assert (moved + 1).device == torch.device("tpu:1")
    assert (moved + 1).tolist() == [3, 5, 7, 9, 11]
    with pytest.raises(RuntimeError, match="tpu:0 and tpu:1"):
        x[1:] + moved


def test_moving_a_module_keeps_its_parameters_and_their_ties():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    weight = model[1].weight = model[0].weight
    for device in ("tpu", "cpu"):
        model.to(device)
        assert model[0].weight is model[1].weight is weight
        assert model(torch.ones(2, device=device)).device.type == device


@pytest.mark.parametrize("where", ["cpu", "tpu", None])
@pytest.mark.parametrize("zipped", [True, False])
def test_save_and_load_keep_views_shared(where, zipped):
    base, file = torch.arange(6.0).view(2, 3).to("tpu") + 1, io.BytesIO()
    torch.save({"whole": base, "column": base[:, 1]}, file, _use_new_zipfile_serialization=zipped)
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location=where)
    loaded["column"].zero_()
    assert loaded["whole"].device.type == (where or "tpu")
    assert loaded["whole"].tolist() == [[1, 0, 3], [4, 0, 6]]


def test_loaded_weights_reuse_the_programs_of_the_saved_ones():
    weight, file = torch.randn(5, 7).to("tpu"), io.BytesIO()
    expected = (weight @ weight.t()).cpu()
    with counting() as counts:
        torch.save(weight, file)
        loaded = torch.load(io.BytesIO(file.getvalue()))
        assert_close(loaded @ loaded.t(), expected)
    assert counts["compiles"] == 0


def test_a_checkpoint_opens_without_the_package(tmp_path):
    torch.save({"x": torch.arange(3.0).to("tpu") * 2}, tmp_path / "saved.pt")
    script = f"""
        import sys, torch
        print(torch.load({str(tmp_path / "saved.pt")!r}, map_location="cpu")["x"].tolist(), "torch_tpu" in sys.modules)
    """
    assert run_script(script, TORCH_DEVICE_BACKEND_AUTOLOAD=0).stdout == "[0.0, 2.0, 4.0] False\n"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deep", "pickle"])
def test_duplicates_are_independent(duplicate):
    original = nn.Parameter(torch.arange(4.0).to("tpu") * 2)
    twin = duplicate(original)
    twin.data.add_(1)
    assert (twin.device, twin.requires_grad) == (original.device, True)
    assert (original.tolist(), twin.tolist()) == ([0, 2, 4, 6], [1, 3, 5, 7])


def test_pointers_tell_views_from_copies_and_safetensors_saves(tmp_path):
    x = torch.arange(8.0).view(2, 4).to("tpu")
    twin = x.clone()
    assert x[1].data_ptr() - x.data_ptr() == 16
    assert abs(twin.data_ptr() - x.data_ptr()) >= x.nbytes and twin.data_ptr() % 64 == 0
    tensors = {"x": x, "twin": twin, "half": x.bfloat16()}
    safetensors.torch.save_file(tensors, tmp_path / "saved.safetensors")
    assert_close(safetensors.torch.load_file(tmp_path / "saved.safetensors"), tensors)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_data_loader_with_workers_and_pinned_memory():
    total = torch.zeros((), device="tpu")
    for (batch,) in DataLoader(TensorDataset(torch.arange(20.0)), batch_size=5, num_workers=2, pin_memory=True):
        assert batch.is_pinned()
        total += batch.to("tpu", non_blocking=True).sum()
    assert total.item() == 190
