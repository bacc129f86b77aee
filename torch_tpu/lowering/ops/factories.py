"""Tensors made from numbers. ATen's own zeros, ones and full are `empty` and then a fill."""

import math
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_tpu.lowering.dtypes import convert, is_complex, is_exact, opmath
from torch_tpu.lowering.ops.arguments import check_fill
from torch_tpu.lowering.ops.templates import like_input
from torch_tpu.lowering.registry import Scalar, Template, aten, define, kernel, rule


@rule(aten.fill, meta=like_input, check=check_fill)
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


@kernel(aten.range.step)
def closed_range(start: Any, end: Any, step: Any, *, dtype: torch.dtype | None, device: Any, **_: Any) -> torch.Tensor:
    torch.arange(start, end, step, device="meta")  # Raises if the step does not lead to the end.
    like = torch.empty(math.floor((end - start) / step) + 1, dtype=dtype, device=device)
    return _STEPS(like, start, step)


def evenly_spaced(start: Array, end: Array, count: int) -> Array:
    """Each half is measured from its own end, so that both ends are exact."""
    if count == 1:
        return start[None]
    position = jnp.arange(count, dtype=start.real.dtype)
    # XLA would multiply by a constant's rounded reciprocal.
    step = (end - start) / jnp.where(jnp.isnan(start), start, count - 1)
    return jnp.where(position < count // 2, start + step * position, end - step * (count - 1 - position))


@rule(aten.linspace)
def linspace(start: Scalar, end: Scalar, count: int, *, out: Template) -> Array:
    dtype = jnp.float64 if is_exact(out.dtype) else opmath(out.dtype)
    return evenly_spaced(convert(convert(start, out.dtype), dtype), convert(convert(end, out.dtype), dtype), count)


@rule(aten.logspace)
def logspace(start: Scalar, end: Scalar, count: int, base: Scalar, *, out: Template) -> Array:
    dtype = out.dtype if is_complex(out.dtype) else jnp.float64
    start, end = (convert(convert(number, out.dtype), dtype) for number in (start, end))
    return jnp.power(convert(base, dtype), evenly_spaced(start, end, count))
