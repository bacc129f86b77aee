import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import torch_tpu
from tests.export.models import evaluate, state_of, trained
from tests.support.process import run_script


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("state", torch.arange(3.0))

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.stablehlo"


def round_trip(path, model, *args, **kwargs):
    torch_tpu.export.to_stablehlo(model, args, path, kwargs=kwargs)
    return torch_tpu.export.load_stablehlo(path)


def test_jax_alone_runs_a_trained_mingpt_and_resnet(tmp_path):
    expected = {}
    for name in ("mingpt", "resnet"):
        model, (example, other) = trained(name)
        before = state_of(model)
        torch_tpu.export.to_stablehlo(model, (example,), tmp_path / f"{name}.stablehlo")
        assert state_of(model) == before
        np.save(tmp_path / f"{name}.npy", other.cpu().numpy())
        expected[name] = evaluate(model, other)

    script = f"""
        import sys
        sys.modules.update(torch=None, torch_tpu=None)
        sys.path.insert(0, "{tmp_path}/mingpt.stablehlo")
        import numpy as np, stablehlo_loader
        for name in {list(expected)}:
            base = "{tmp_path}/" + name
            np.save(base, stablehlo_loader.load(base + ".stablehlo")(np.load(base + ".npy")))
    """
    run_script(script, JAX_PLATFORMS="cpu")

    for name, values in expected.items():
        actual = np.load(tmp_path / f"{name}.npy")
        print(name, np.abs(actual - values).max())
        np.testing.assert_allclose(actual, values, rtol=0, atol=1e-4)


def test_a_file_of_the_first_version_still_opens():
    # Never write it again. It is an nn.Embedding(3, 2) whose weights count from 0, and then a Tanh.
    model = torch_tpu.export.load_stablehlo(Path(__file__).with_name("version_1.stablehlo"))

    np.testing.assert_allclose(model([2, 0]), np.tanh([[4, 5], [0, 1]]), rtol=1e-6)
    with pytest.raises(IndexError):
        model([3, 0])


@pytest.mark.parametrize("device", ["tpu", "cpu"])
def test_ties_strides_attributes_keywords_and_several_outputs(path, device):
    def forward(self, x, *, scale, shift):
        y = self.second(self.first(x)) * scale + shift + self.masks[0] + torch.tensor([1, 2, 3], device=x.device)
        return {"y": y.t(), "nothing": None, "top": y.topk(2).indices, "gelu": nn.functional.gelu(y).bfloat16()}

    torch.manual_seed(0)
    model = Function(forward)
    model.first, model.second = nn.Linear(3, 3), nn.Linear(3, 3)
    model.to(device)
    model.first.weight = model.second.weight = nn.Parameter(torch.randn(3, 3).to(device).t())
    model.masks = [torch.tensor([True, False, True]).to(device)]
    x, shift = torch.randn(3, 2).t(), torch.tensor(0.5)

    loaded = round_trip(path, model, x.to(device), scale=2, shift=shift.to(device))

    expected = {k: v for k, v in model(x.to(device), scale=2, shift=shift.to(device)).items() if v is not None}
    assert [entry["name"] for entry in loaded.manifest["outputs"]] == list(expected)
    assert sum(entry["shape"] == [3, 3] for entry in loaded.manifest["weights"]) == 1
    for actual, wanted in zip(loaded(x, shift), expected.values(), strict=True):
        assert f"torch.{actual.dtype}" == str(wanted.dtype)
        np.testing.assert_allclose(np.asarray(actual, np.float64), wanted.detach().cpu().double(), atol=1e-5)


def test_the_same_model_gives_the_same_bytes(path):
    model, x = nn.Linear(2, 2).to("tpu", torch.bfloat16), torch.ones(2, dtype=torch.bfloat16)
    round_trip(path, model, x)
    first = path.read_bytes()

    loaded = round_trip(path, model, x)

    assert path.read_bytes() == first and b"torch_tpu/lowering" not in first
    assert loaded([1, 1]).tolist() == model(x.to("tpu")).tolist()


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda self, x: x if x.sum() > 0 else -x, ValueError, "a host read"),
        (lambda self, x: x[x > 0], ValueError, "a host read"),
        (lambda self, x: x + torch.randn_like(x), ValueError, "random"),
        (lambda self, x: self.state.add_(x), ValueError, "changes state"),
        (lambda self, x: (x, "text"), TypeError, "'1' is a str"),
    ],
)
def test_what_a_file_cannot_hold_is_an_error_that_loses_nothing(path, function, error, message):
    model = Function(function).to("tpu")
    path.write_text("the last export")

    with pytest.raises(error, match=message):
        round_trip(path, model, torch.ones(3, device="tpu"))

    assert list(path.parent.iterdir()) == [path] and path.read_text() == "the last export"
    assert model.state.tolist() == [0, 1, 2]


def test_the_loader_refuses_other_shapes_damaged_files_and_later_versions(path):
    loaded = round_trip(path, nn.Linear(2, 2), torch.ones(2))
    with pytest.raises(ValueError, match=r"exported as float32\[2\], but got float64\[3\]"):
        loaded(np.ones(3))

    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="not a whole file"):
        torch_tpu.export.load_stablehlo(path)

    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("manifest.json", json.dumps(loaded.manifest | {"version": 99}))
    with pytest.raises(ValueError, match="version 99"):
        torch_tpu.export.load_stablehlo(path)


def test_to_litert_without_its_extra_says_what_to_install(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "litert_torch", None)

    with pytest.raises(ModuleNotFoundError, match="`litert` extra"):
        torch_tpu.export.to_litert(nn.Linear(2, 2), (torch.ones(2),), path)
