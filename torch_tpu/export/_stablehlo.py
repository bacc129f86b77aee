"""A model as a portable StableHLO program with its weights. docs/export.md gives the format."""

import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array
from jax.extend.mlir.dialects import stablehlo
from torch import Tensor, nn

from torch_tpu import _C, runtime
from torch_tpu._compat import compiling_state_context
from torch_tpu._compat.jax import _jax, mlir
from torch_tpu._version import __version__
from torch_tpu.export import _stablehlo_loader
from torch_tpu.export._discovery import skip_metadata_service
from torch_tpu.export._inference import Inference
from torch_tpu.export._writing import replacing
from torch_tpu.lowering import context, workarounds
from torch_tpu.lowering.captured_graph import CapturedGraph
from torch_tpu.lowering.ir import Inputs
from torch_tpu.lowering.module import jax_settings
from torch_tpu.runtime.capture import NotCapturable, capture

_PORTABLE = context.Target("pjrt")  # Its rules use no platform's custom calls.


def _record(inference: Inference) -> tuple[CapturedGraph, dict[str, Tensor]]:
    weights, outputs = list(inference.weights.values()), {}
    device = torch.device("tpu", _C.current_device())

    def run(placeholders: list[Tensor]) -> list[Tensor]:
        outputs.update(inference.copy(placeholders[: len(weights)], device).named_outputs(placeholders[len(weights) :]))
        return [tensor.to(device) for tensor in outputs.values()]

    try:
        # Libraries leave out their checks of tensors' values when they see that they are being exported.
        with torch.no_grad(), compiling_state_context():
            body, written = capture(run, weights + list(inference.inputs.values()), device.index)
    except NotCapturable as obstacle:
        raise ValueError(
            f"The model cannot be exported as one program because of {obstacle}; the traceback above has the line. "
            "Its ops and shapes must not depend on a tensor's values, and each tensor that it uses must be an "
            "argument, a parameter or a buffer."
        ) from obstacle.__cause__
    if changed := [name for i, name in enumerate(inference.weights) if i in written]:
        raise ValueError(f"The model changes {', '.join(changed)} as it runs. Pass that state in, and return it.")
    if body.draws:
        raise ValueError("The model draws random numbers even in eval mode. Pass the noise in as an argument.")
    return body, outputs


def _lower(body: CapturedGraph, output_count: int) -> tuple[bytes, str, list[context.Check]]:
    """The program, the version of StableHLO that it is written in, and the checks that its last result stands for."""
    checks: list[context.Check] = []

    def model(*arrays: Array) -> list[Array]:
        with context.tracing(_PORTABLE) as trace:
            outputs = body(Inputs(arrays, (), None, None))[:output_count]
        checks.extend(trace.checks)
        return [*outputs, jnp.stack([*trace.flags, False])]

    with jax_settings(), jax.default_device(runtime.current().client.device(0)):
        traced = jax.jit(model, keep_unused=True).trace(*(view.template for view in body.placeholders))
        if traced.jaxpr.effects:
            raise ValueError("The model communicates with other ranks or with Python, which a file cannot hold.")
        module: Any = traced.lower(lowering_platforms=(_PORTABLE.platform,)).compiler_ir()
    workarounds.prepare(module, _PORTABLE)
    version = stablehlo.get_version_from_compatibility_requirement(stablehlo.StablehloCompatibilityRequirement.WEEK_12)
    with module.context:
        # The locations would name the files of this machine.
        mlir.passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
    return _jax.mlir.serialize_portable_artifact(mlir.module_to_bytecode(module), version, False), version, checks


def _entries(tensors: Mapping[str, Tensor]) -> list[dict[str, Any]]:
    return [
        {"name": name, "dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}
        for name, tensor in tensors.items()
    ]


def _add(archive: zipfile.ZipFile, name: str, data: Any) -> None:
    """With no date, so that the same model gives the same bytes."""
    archive.writestr(zipfile.ZipInfo(name), data)


def to_stablehlo(
    model: nn.Module,
    args: Sequence[Any] | Tensor,
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Writes `model(*args, **kwargs)`, in eval mode and for those shapes, as a file that JAX alone can run.

    The model may be on the device or on the CPU, and is not changed.
    """
    inference = Inference(model, args, kwargs)
    runtime.current()
    with replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        body, outputs = _record(inference)
        program, stablehlo_version, checks = _lower(body, len(outputs))
        weights = [entry | {"file": f"weights/{i}"} for i, entry in enumerate(_entries(inference.weights))]
        manifest = {
            "format": _stablehlo_loader.FORMAT,
            "version": _stablehlo_loader.VERSION,
            "producer": f"torch_tpu {__version__}",
            "stablehlo_version": stablehlo_version,
            "weights": weights,
            "inputs": _entries(inference.inputs),
            "outputs": _entries(outputs),
            "checks": [check._asdict() for check in checks],
        }
        _add(archive, "manifest.json", json.dumps(manifest, indent=1))
        _add(archive, "program.mlirbc", program)
        _add(archive, "stablehlo_loader.py", Path(_stablehlo_loader.__file__).read_bytes())
        for entry, tensor in zip(weights, inference.weights.values(), strict=True):
            values = (
                tensor.detach()
                .cpu()
                .resolve_conj()
                .resolve_neg()
                .flatten()
                .clone(memory_format=torch.contiguous_format)
            )
            _add(archive, entry["file"], values.view(torch.uint8).numpy().data if values.numel() else b"")


def load_stablehlo(path: str | os.PathLike[str]) -> _stablehlo_loader.Model:
    """Opens a file from this release or any earlier one, on the current device. It takes and returns JAX's arrays."""
    skip_metadata_service()
    return _stablehlo_loader.load(path, runtime.current().client.device(_C.current_device()))
