"""Lets safetensors load onto the device.

Its list of device names is compiled in, and PEFT and Accelerate hand it the current accelerator's unasked. So a file
that is opened for "tpu" is read on the CPU, and each tensor is moved as it is taken. Other devices are left alone.
"""

import sys
from typing import Any

import safetensors
import torch
import wrapt

_original = safetensors.safe_open
# Modules that import safe_open by name, and so may already hold the original.
_IMPORTERS = ("safetensors", "safetensors.torch", "accelerate.utils.modeling", "accelerate.utils.offload")


class _Moving(wrapt.BaseObjectProxy):
    """An open file, or one tensor's slice in it. wrapt keeps attributes that start with `_self_` on the proxy."""

    def __init__(self, source: Any, device: torch.device) -> None:
        super().__init__(source)
        self._self_device = device

    def __enter__(self) -> "_Moving":
        self.__wrapped__.__enter__()
        return self

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.__wrapped__[index].to(self._self_device)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self.__wrapped__.get_tensor(name).to(self._self_device)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self.__wrapped__.offset_keys()}

    def get_slice(self, name: str) -> "_Moving":
        return _Moving(self.__wrapped__.get_slice(name), self._self_device)


def _open(filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
    if str(device).partition(":")[0] == "tpu" and framework in ("pt", "torch", "pytorch"):
        return _Moving(_original(filename, framework, "cpu", **options), torch.device(device))
    return _original(filename, framework, device, **options)


# safe_open is a class, and wrapt's wrapper still serves as one in isinstance().
_wrapper = wrapt.FunctionWrapper(_original, lambda _class, _instance, args, kwargs: _open(*args, **kwargs))
for _module in map(sys.modules.get, _IMPORTERS):
    if getattr(_module, "safe_open", None) is _original:
        vars(_module)["safe_open"] = _wrapper
