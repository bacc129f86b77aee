"""litert-torch downgrades other packages, so this runs in an environment of its own. From the root:

python -m venv /tmp/litert && /tmp/litert/bin/pip install torch==2.13.0 ".[litert]" pytest
python setup.py build_ext --inplace
/tmp/litert/bin/pytest -m manual tests/export/litert_test.py
"""

import numpy as np
import pytest
import torch

import torch_tpu
from tests.export.models import evaluate, state_of, trained

pytestmark = pytest.mark.manual


def interpret(path, x):
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(model_path=str(path)).get_signature_runner()
    return runner(args_0=x.cpu().numpy().astype(runner.get_input_details()["args_0"]["dtype"]))["output_0"]


@pytest.mark.parametrize("name", ["mingpt", "resnet"])
def test_a_trained_model_runs_in_the_interpreter(name, tmp_path):
    model, (example, other) = trained(name)
    before = state_of(model)

    full = torch_tpu.export.to_litert(model, (example,), tmp_path / "full.tflite")
    small = torch_tpu.export.to_litert(model, (example,), tmp_path / "small.tflite", quantize="int8")

    print(name, full, small)
    assert state_of(model) == before
    np.testing.assert_allclose(interpret(tmp_path / "full.tflite", other), evaluate(model, other), rtol=0, atol=1e-4)
    error = np.abs(interpret(tmp_path / "small.tflite", example) - evaluate(model, example)).max()
    assert full.max_error < 1e-4 < small.max_error == pytest.approx(error, abs=1e-5)
    assert small.relative_error < 0.05 and small.size_bytes < full.size_bytes / 2


def test_a_bfloat16_model_with_keywords_and_several_outputs(tmp_path):
    class Model(torch.nn.Linear):
        def forward(self, x, *, shift):
            y = super().forward(x) + shift + torch.ones(1, device=self.device, dtype=x.dtype)
            return {"y": y, "sum": y.sum(-1)}

    model, x = Model(4, 4).to("tpu", torch.bfloat16), torch.ones(2, 4).to("tpu", torch.bfloat16)
    model.device = torch.device("tpu")

    report = torch_tpu.export.to_litert(model, x, tmp_path / "model.tflite", kwargs={"shift": x * 2})

    assert report.relative_error < 2 * torch.finfo(torch.bfloat16).eps
