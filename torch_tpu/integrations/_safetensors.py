"""Lets safetensors load onto the device.

Its list of device names is compiled in, and PEFT and Accelerate hand it the current accelerator's unasked. So a file
that is opened for "tpu" is read on the CPU, and each tensor is moved as it is taken. Other devices are left alone.
"""

import sys
from typing import Any

import safetensors
import torch

_original = safetensors.safe_open
# These take the name when they are imported, which may have happened already.
_IMPORTERS = ("safetensors", "safetensors.torch", "accelerate.utils.modeling", "accelerate.utils.offload")


class _Moving:
    def __init__(self, source: Any, device: torch.device) -> None:
        self._source = source
        self._device = device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)


class _Slice(_Moving):
    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._source[index].to(self._device)


class _File(_Moving):
    def __enter__(self) -> "_File":
        self._source.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._source.__exit__(*error)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self._source.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self._source.offset_keys()}

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self._source.get_slice(name), self._device)


class _Opener(type):
    """safetensors' class cannot be subclassed, and programs use it as a type."""

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, (_original, _File))

    def __call__(cls, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
        if str(device).partition(":")[0] == "tpu" and framework in ("pt", "torch", "pytorch"):
            return _File(_original(filename, framework, "cpu", **options), torch.device(device))
        return _original(filename, framework, device, **options)


class safe_open(metaclass=_Opener):
    __doc__ = _original.__doc__


for _module in map(sys.modules.get, _IMPORTERS):
    if getattr(_module, "safe_open", None) is _original:
        vars(_module)["safe_open"] = safe_open
