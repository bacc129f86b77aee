"""For the layers' rules: descriptions of their results, and backward passes made from linear forward ones."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from jax import Array
from torch._prims_common import suggest_memory_format


def empty(shape: Sequence[int], dtype: torch.dtype, *layouts: torch.Tensor) -> torch.Tensor:
    """A meta tensor, which is channels-last if one of `layouts` is."""
    formats = [suggest_memory_format(x) for x in layouts if x.dim() == len(shape)]
    chosen = next((found for found in formats if found is not torch.contiguous_format), torch.contiguous_format)
    return torch.empty(tuple(shape), dtype=dtype, device="meta", memory_format=chosen)


def like(x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return empty(x.shape, x.dtype, x)


def like_second(grad: torch.Tensor, x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    """The gradient of a backward op's input."""
    return like(x)


def require(condition: object, message: str, error: type[Exception] = RuntimeError) -> None:
    if not condition:
        raise error(message)


def require_floating(name: str, x: torch.Tensor) -> None:
    require(x.is_floating_point(), f"{name} needs a floating-point input, but got {x.dtype}", NotImplementedError)


def per_axis(values: Sequence[int], rank: int) -> tuple[int, ...]:
    """ATen lets one number stand for all the axes."""
    return tuple(values) * (rank if len(values) == 1 else 1)


def transposed(linear: Callable[[Array], Array], shape: Sequence[int], grad: Array) -> Array:
    """The gradient of a linear function whose input has this shape."""
    return jax.linear_transpose(linear, jax.ShapeDtypeStruct(tuple(shape), grad.dtype))(grad)[0]
