"""A native `tpu` device for PyTorch. Importing this package registers it, and `torch.tpu` is its API."""

import importlib
from types import ModuleType

import torch

from torch_tpu import _version
from torch_tpu._version import __version__

# Checked before the extension loads: beside another release it would fail on an undefined symbol, or corrupt memory.
if torch.__version__.partition("+")[0] != _version.TORCH_VERSION:
    raise ImportError(
        f"torch_tpu {__version__} was built against torch {_version.TORCH_VERSION}, but torch {torch.__version__} is "
        f"installed. Run `pip install torch=={_version.TORCH_VERSION}`."
    )

from torch_tpu import _loader

_loader.load()

__all__ = ["__version__"]


def __getattr__(name: str) -> ModuleType:
    """`torch_tpu.export` needs JAX, so it is imported at first use."""
    if name == "export":
        return importlib.import_module("torch_tpu.export")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
