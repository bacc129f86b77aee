"""Errors that come to light after the call that caused them has returned."""

import builtins
from typing import NamedTuple, NoReturn

import torch

from torch_tpu.lowering.context import Check


class Fault(NamedTuple):
    """What a lost value holds in place of a buffer. It keeps no traceback, which would keep tensors alive."""

    error: type[Exception]
    message: str

    @classmethod
    def of_check(cls, check: Check) -> "Fault":
        error = next(getattr(home, check.error) for home in (builtins, torch._C) if hasattr(home, check.error))
        return cls(error, check.message)

    @classmethod
    def of_exception(cls, what: str, error: Exception) -> "Fault":
        text = str(error) or type(error).__name__
        exhausted = isinstance(error, torch.OutOfMemoryError) or "RESOURCE_EXHAUSTED" in text or "Out of memory" in text
        return cls(torch.OutOfMemoryError if exhausted else RuntimeError, f"{what}: {text}")

    def throw(self) -> NoReturn:
        raise self.error(self.message)
