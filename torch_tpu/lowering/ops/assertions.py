"""Assertions on data, which do not wait for the device."""

import torch
from jax import Array

from torch_tpu.lowering.context import fail_if
from torch_tpu.lowering.registry import aten, rule


def _one_value(x: torch.Tensor, message: str = "") -> None:
    if x.numel() != 1:
        raise RuntimeError(f"Boolean value of Tensor with {x.numel()} values is ambiguous")


@rule(aten._assert_async, meta=_one_value, has_effect=True)
def assert_async(x: Array, message: str = "") -> None:
    fail_if(x == 0, RuntimeError, message or "Expected Tensor with single nonzero value, but got zero")
