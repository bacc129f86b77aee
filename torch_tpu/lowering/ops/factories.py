"""Tensors made from numbers. ATen's own zeros, ones and full are `empty` and then a fill."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_tpu.lowering.dtypes import convert, is_complex, is_exact, opmath
from torch_tpu.lowering.ops.arguments import check_fill
from torch_tpu.lowering.ops.indexing import position_dtype
from torch_tpu.lowering.ops.templates import like_input
from torch_tpu.lowering.registry import Scalar, Template, aten, define, kernel, rule


@rule(aten.fill, meta=like_input, check=check_fill)
def fill(x: Template, value: Scalar) -> Scalar:
    return value


@rule(aten.zero, meta=like_input)
def zero(x: Template) -> Scalar:
    return 0


_STEPS = define("steps(Tensor like, Scalar origin, Scalar step, float origin_index) -> Tensor")


@rule(_STEPS, meta=like_input)
def steps(like: Template, origin: Scalar, step: Scalar, origin_index: Scalar) -> Array:
    dtype = jnp.dtype(jnp.int64) if is_exact(like.dtype) else opmath(like.dtype)
    index_dtype = position_dtype(like.size)
    counts = lax.iota(index_dtype, like.size) - convert(origin_index, index_dtype)
    return convert(origin, dtype) + convert(step, dtype) * counts.astype(dtype)


def _steps_from(start: Any, end: Any, step: Any, like: torch.Tensor) -> torch.Tensor:
    """The numbers stay run-time arguments, so the positions of a decoding loop compile nothing."""
    for number in (start, end, step):
        if abs(number) >= 2**63:
            torch.arange(number, number, dtype=like.dtype, device="cpu")  # Raises if it overflows.
    index = 0.0
    if like.dtype is torch.float32 and start * step < 0:
        # The CPU computes in float64. In float32, steps that lead back towards 0 would leave mostly rounding error,
        # so they are counted from the element nearest 0. Its index must survive being passed as a float32.
        index = float(np.float32(min(round(-start / step), like.numel())))
        start += step * index
    return _STEPS(like, start, step, index)


@kernel(aten.arange.start_step)
def arange(start: Any, end: Any, step: Any, *, dtype: torch.dtype | None, device: Any, **_: Any) -> torch.Tensor:
    like = torch.arange(start, end, step, dtype=dtype, device="meta")
    return _steps_from(start, end, step, torch.empty_like(like, device=device))


@kernel(aten.range.step)
def closed_range(start: Any, end: Any, step: Any, *, dtype: torch.dtype | None, device: Any, **_: Any) -> torch.Tensor:
    torch.arange(start, end, step, device="meta")  # Raises if the step does not lead to the end.
    return _steps_from(start, end, step, torch.empty(math.floor((end - start) / step) + 1, dtype=dtype, device=device))


def evenly_spaced(start: Array, end: Array, count: int) -> Array:
    """Each half is measured from its own end, so that both ends are exact."""
    if count == 1:
        return start[None]
    position = jnp.arange(count, dtype=start.real.dtype)
    step = (end - start) / (count - 1)
    return jnp.where(position < count // 2, start + step * position, end - step * (count - 1 - position))


@rule(aten.linspace)
def linspace(start: Scalar, end: Scalar, count: int, *, out: Template) -> Array:
    dtype = jnp.float64 if is_exact(out.dtype) else opmath(out.dtype)
    return evenly_spaced(convert(convert(start, out.dtype), dtype), convert(convert(end, out.dtype), dtype), count)


@rule(aten.logspace)
def logspace(start: Scalar, end: Scalar, count: int, base: float, *, out: Template) -> Array:
    """The base is a constant: at run time it would be rounded to float32, and the power would multiply that error."""
    dtype = out.dtype if is_complex(out.dtype) else jnp.float64
    start, end = (convert(convert(number, out.dtype), dtype) for number in (start, end))
    return jnp.power(convert(base, dtype), evenly_spaced(start, end, count))
