"""Runs a model that torch_tpu.export.to_stablehlo wrote. It needs only JAX, and each file holds a copy of it."""

import builtins
import dataclasses
import json
import os
import zipfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

FORMAT = "torch_tpu.stablehlo"
VERSION = 1

# Round where PyTorch does; and on a CPU, keep the barriers that order reads before writes.
_OPTIONS = {"xla_allow_excess_precision": False}
_CPU_OPTIONS = {"xla_disable_hlo_passes": "cse_barrier_expander,small-while-loop-hoisting"}


def _type(entry: dict[str, Any]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(entry["shape"]), jnp.dtype(entry["dtype"]))


class Model:
    """Call it with an array for each of `manifest["inputs"]`. It returns an array, or a tuple if there are several."""

    def __init__(self, manifest: dict[str, Any], program: bytes, weights: list[Any], device: Any) -> None:
        self.manifest = manifest
        self._device = device
        arguments = [_type(entry) for entry in manifest["weights"] + manifest["inputs"]]
        results = [*map(_type, manifest["outputs"]), jax.ShapeDtypeStruct((len(manifest["checks"]) + 1,), np.bool_)]
        with jax.enable_x64(True), jax.default_device(device):
            self._weights = jax.device_put(weights, device)
            # JAX's own container for a program needs flatbuffers, and is readable for months only. So a stand-in with
            # the same types is exported here, and given the stored program.
            stand_in = jax.jit(lambda *_: [jnp.zeros(each.shape, each.dtype) for each in results], keep_unused=True)
            exported = jax.export.export(stand_in, platforms=[device.platform])(*arguments)
        exported = dataclasses.replace(exported, mlir_module_serialized=program)
        self._call = jax.jit(
            exported.call, compiler_options=_OPTIONS | (_CPU_OPTIONS if device.platform == "cpu" else {})
        )

    def __call__(self, *inputs: Any) -> Any:
        entries = self.manifest["inputs"]
        if len(inputs) != len(entries):
            raise TypeError(f"The model takes {len(entries)} array(s), but was given {len(inputs)}.")
        arrays = []
        for entry, given in zip(entries, inputs, strict=True):
            array, wanted = given if isinstance(given, jax.Array) else np.asarray(given), _type(entry)
            is_truncated = jnp.issubdtype(array.dtype, jnp.inexact) and not jnp.issubdtype(wanted.dtype, jnp.inexact)
            if array.shape != wanted.shape or is_truncated:
                raise ValueError(
                    f"Input {entry['name']} was exported as {entry['dtype']}{entry['shape']}, but got "
                    f"{array.dtype}{list(array.shape)}. Pad it, or export the model again with such an example."
                )
            arrays.append((array, wanted.dtype))
        with jax.enable_x64(True), jax.default_device(self._device):
            on_device = jax.device_put([array.astype(dtype) for array, dtype in arrays], self._device)
            *outputs, failed = self._call(*self._weights, *on_device)
        for check, has_failed in zip(self.manifest["checks"], np.asarray(failed), strict=False):
            if has_failed:
                error = getattr(builtins, check["error"], None)
                raise (error if isinstance(error, type) and issubclass(error, Exception) else RuntimeError)(
                    check["message"]
                )
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def load(path: str | os.PathLike[str], device: Any = None) -> Model:
    """`device` is one of `jax.devices()`, and by default the first."""
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read("manifest.json"))
            if manifest["format"] != FORMAT:
                raise KeyError(f"its format is {manifest['format']}")
            if manifest["version"] > VERSION:
                raise ValueError(
                    f"{path} has version {manifest['version']} of the format, and this loader reads up to {VERSION}. "
                    "Use a later release, or the loader inside the file."
                )
            program = archive.read("program.mlirbc")
            weights = [
                np.frombuffer(archive.read(entry["file"]), _type(entry).dtype).reshape(entry["shape"])
                for entry in manifest["weights"]
            ]
    except (zipfile.BadZipFile, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a whole file from to_stablehlo: {error}") from None
    return Model(manifest, program, weights, device or jax.devices()[0])
