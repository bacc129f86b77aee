"""A model as a .tflite file, through Google's litert-torch."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from torch_tpu.export._discovery import skip_metadata_service
from torch_tpu.export._inference import Inference
from torch_tpu.export._writing import replacing


@dataclasses.dataclass(frozen=True)
class LiteRTReport:
    """How the file's outputs compare with the model's own, on the example arguments."""

    size_bytes: int
    max_error: float
    relative_error: float  # The worst of the outputs' errors, each over that output's largest value.


def _import_converter() -> ModuleType:
    skip_metadata_service()
    try:
        import litert_torch
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"to_litert needs litert-torch ({error}). Install this package's `litert` extra, or run `pip install "
            "litert-torch==0.10.0`. It is 2 GB and downgrades other packages, so give it an environment of its own.",
            name=error.name,
        ) from error
    return litert_torch


def _for_litert(tensor: Tensor) -> Tensor:
    """A copy on the CPU. LiteRT's kernels have no bfloat16, and few have float16."""
    dtype = torch.float32 if tensor.dtype in (torch.bfloat16, torch.float16) else tensor.dtype
    return tensor.detach().cpu().to(dtype, memory_format=torch.contiguous_format, copy=True)


def _quantized(path: Path) -> bytes:
    from ai_edge_quantizer import quantizer, recipe

    result = quantizer.Quantizer(path.read_bytes(), recipe.dynamic_wi8_afp32()).quantize(enable_progress_report=False)
    return bytes(result.quantized_model)


def _run(path: Path, inputs: Sequence[Tensor]) -> list[Tensor]:
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(model_path=str(path)).get_signature_runner()
    arrays = {
        name: inputs[int(name.removeprefix("args_"))].numpy().astype(details["dtype"])
        for name, details in runner.get_input_details().items()
    }
    outputs = runner(**arrays)
    return [torch.from_numpy(np.array(outputs[f"output_{i}"])) for i in range(len(outputs))]


def _errors(actual: Tensor, expected: Tensor) -> tuple[float, float]:
    if not expected.numel():
        return 0.0, 0.0
    actual, expected = actual.double().reshape(expected.shape), expected.cpu().double()
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    error = (actual - expected).abs().nan_to_num(np.inf, np.inf).masked_fill(same, 0).max()
    return error.item(), (error / expected.abs().nan_to_num(0, 0).max()).item() if error else 0.0


def to_litert(
    model: nn.Module,
    args: Sequence[Any] | Tensor,
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    quantize: Literal["int8"] | None = None,
) -> LiteRTReport:
    """Writes `model(*args, **kwargs)`, in eval mode and for those shapes, as a .tflite file, and then runs the file.

    `quantize="int8"` stores the weights in 8 bits, and has the activations quantised as it runs. The model is not
    changed, and stays on its device.
    """
    if quantize not in (None, "int8"):
        raise ValueError(f'quantize must be None or "int8", but got {quantize!r}.')
    inference = Inference(model, args, kwargs)
    converter = _import_converter()
    weights, inputs = inference.weights.values(), inference.inputs.values()
    with replacing(path) as temporary, torch.no_grad():
        in_place = inference.copy([weight.detach().clone() for weight in weights], inference.device)
        expected = [output.cpu() for output in in_place(*(x.to(inference.device, copy=True) for x in inputs))]
        del in_place
        on_cpu = inference.copy(list(map(_for_litert, weights)), torch.device("cpu"))
        converter.convert(on_cpu, tuple(map(_for_litert, inputs))).export(str(temporary))
        if quantize:
            temporary.write_bytes(_quantized(temporary))
        actual = _run(temporary, list(map(_for_litert, inputs)))
        errors, relative = zip(*(_errors(*pair) for pair in zip(actual, expected, strict=True)), strict=True)
        return LiteRTReport(temporary.stat().st_size, max(errors), max(relative))
