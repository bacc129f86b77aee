"""Tensors made from numbers. ATen's own zeros, ones and full are `empty` and then a fill."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_tpu.lowering.dtypes import convert, is_exact, opmath
from torch_tpu.lowering.registry import Number, Scalar, Template, aten, define, kernel, rule


def _check_fill(x: torch.Tensor, value: torch.Tensor | Number) -> None:
    if not isinstance(value, torch.Tensor):
        torch.empty(1, dtype=x.dtype).fill_(value)  # Raises if the number overflows the dtype.
    elif value.dim() != 0:
        raise RuntimeError(
            f"fill_ only supports 0-dimension value tensor but got tensor with {value.dim()} dimensions."
        )


def like_input(x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return torch.empty_like(x, device="meta")


@rule(aten.fill, meta=like_input, check=_check_fill)
def fill(x: Template, value: Scalar) -> Scalar:
    return value


@rule(aten.zero, meta=like_input)
def zero(x: Template) -> Scalar:
    return 0


_STEPS = define("steps(Tensor like, Scalar start, Scalar step) -> Tensor")


@rule(_STEPS, meta=like_input)
def steps(like: Template, start: Scalar, step: Scalar) -> Array:
    dtype = jnp.dtype(jnp.int64) if is_exact(like.dtype) else opmath(like.dtype)
    return convert(start, dtype) + convert(step, dtype) * lax.iota(dtype, like.size)


@kernel(aten.arange.start_step)
def arange(start: Any, end: Any, step: Any, *, dtype: torch.dtype | None, device: Any, **_: Any) -> torch.Tensor:
    """The ends stay run-time numbers, so the positions of a decoding loop compile nothing."""
    like = torch.arange(start, end, step, dtype=dtype, device="meta")
    return _STEPS(torch.empty_like(like, device=device), start, step)
