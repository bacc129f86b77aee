"""Checks that rules of several families make of an op's arguments, and ATen's shorthand for sizes."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_tpu.lowering.registry import Number


def require(condition: object, message: str, error: type[Exception] = RuntimeError) -> None:
    if not condition:
        raise error(message)


def require_floating(name: str, x: torch.Tensor) -> None:
    require(x.is_floating_point(), f"{name} needs a floating-point input, but got {x.dtype}", NotImplementedError)


def check_ordered(x: torch.Tensor, *_: Any, **__: Any) -> None:
    if x.is_complex():
        raise NotImplementedError(f"Complex numbers have no order, but got {x.dtype}")


def check_same_dtype(*arguments: Any, **_: Any) -> None:
    dtypes = [argument.dtype for argument in arguments if isinstance(argument, torch.Tensor)]
    if len(set(dtypes)) > 1:
        raise RuntimeError(f"expected all operands to have the same dtype, but got: {' != '.join(map(str, dtypes))}")


def check_fill(x: torch.Tensor, value: torch.Tensor | Number) -> None:
    if isinstance(value, torch.Tensor) and value.dim() != 0:
        raise RuntimeError(
            f"fill_ only supports 0-dimension value tensor but got tensor with {value.dim()} dimensions."
        )


def per_axis(values: Sequence[int], rank: int) -> tuple[int, ...]:
    """ATen lets one number stand for all the axes."""
    return tuple(values) * (rank if len(values) == 1 else 1)
