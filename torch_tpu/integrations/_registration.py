"""Applies each adapter once its library has been imported, before or after this package. It imports no library."""

import functools
import importlib
import warnings

from torch_tpu._import_hook import after_import

# The library's module, the adapter, and the release that it was written for.
_ADAPTERS = [
    ("safetensors", "_safetensors", "safetensors 0.8"),
    ("accelerate.state", "_accelerate", "Accelerate 1.16"),
    ("transformers.trainer", "_trainer", "Transformers 5.27"),
    ("lightning.pytorch", "lightning", "Lightning 2.6"),
]


def _apply(adapter: str, release: str) -> None:
    try:
        importlib.import_module(f"torch_tpu.integrations.{adapter}")
    except (AttributeError, ImportError) as error:
        # This runs inside the library's own import, which must not fail on our account.
        warnings.warn(
            f"torch_tpu's adapter for {release} does not fit the release that is installed, so that library may not "
            f"work on the tpu device: {error}",
            RuntimeWarning,
            stacklevel=1,
        )


def register() -> None:
    for module, adapter, release in _ADAPTERS:
        after_import(module, functools.partial(_apply, adapter, release))
