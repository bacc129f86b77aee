"""Applies each patch of PyTorch once the module that it changes has been imported."""

import functools
import importlib
from typing import Any

from torch_tpu import _C, _settings
from torch_tpu._compat.patches import dlpack
from torch_tpu._import_hook import after_import

_PATCHES = {
    "torch": "printing",
    "torch.autograd.graph": "offload",
    "torch.export.exported_program": "decomposing",
    "torch.multiprocessing.reductions": "sharing",
    "torch.nn.parallel": "data_parallel",
    "torch.random": "fork_rng",
    "torch.utils.benchmark": "benchmark",
}


def _apply(name: str) -> None:
    importlib.import_module(f"torch_tpu._compat.patches.{name}").apply()


def _exchange() -> Any:
    return importlib.import_module("torch_tpu.runtime.exchange")  # It needs JAX.


def register() -> None:
    dlpack.apply(_exchange)
    _C.set_offload_bytes(_settings.OFFLOAD_BYTES.get())
    for module, name in _PATCHES.items():
        after_import(module, functools.partial(_apply, name))
