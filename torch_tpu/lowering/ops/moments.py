"""Variances and norms."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torch_tpu.lowering.dtypes import is_complex, opmath, widen
from torch_tpu.lowering.ops.reduction import Dims, axes_of
from torch_tpu.lowering.registry import Number, Template, aten, rule, rules


def _squared_size(x: Array) -> Array:
    return x.real * x.real + x.imag * x.imag if is_complex(x.dtype) else x * x


def first_finite(x: Array, axes: Sequence[int]) -> Array:
    """The first element of each slice along the axes, or 0 where that is missing or not finite."""
    shape = [1 if axis in axes or axis - x.ndim in axes else size for axis, size in enumerate(x.shape)]
    first = lax.slice(x, [0] * x.ndim, shape) if x.size else jnp.zeros(shape, x.dtype)
    return jnp.where(jnp.isfinite(first), first, 0)


def shifted_mean(x: Array, axes: Sequence[int]) -> Array:
    """A mean that is exact for equal elements. Normalising them would scale a plain mean's rounding error up."""
    first = first_finite(x, axes)
    return first + (x - first).mean(tuple(axes), keepdims=True)


def _spread(root: bool, with_mean: bool) -> Callable[..., Any]:
    def spread(x: Array, dim: Dims, *, correction: float | None, keepdim: bool) -> Any:
        x, axes = widen(x), axes_of(x, dim)
        freedom = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
        mean = shifted_mean(x, axes)
        # Adding what is left over undoes the rounding that a first element far from the others causes.
        rest = (x - mean).mean(axes, keepdims=True)
        # The CPU squares in float64. Dividing by a power of two keeps the squares in range, and rounds nothing.
        largest = jnp.abs(x - mean).max(axes, keepdims=True, initial=0)
        unit = jnp.where(largest > 2.0**40, 2.0**80, jnp.where(largest < 2.0**-40, 2.0**-80, 1)).astype(largest.dtype)
        mean = jnp.where(jnp.isfinite(rest), mean + rest, mean)
        variance = _squared_size((x - mean) / unit).sum(axes, keepdims=True) / max(freedom, 0)
        result = jnp.sqrt(variance) * unit if root else variance * unit * unit
        result = result if keepdim else result.squeeze(axes)
        return (result, mean.reshape(result.shape)) if with_mean else result

    return spread


rules(
    {
        aten.var.correction: _spread(root=False, with_mean=False),
        aten.std.correction: _spread(root=True, with_mean=False),
        aten.var_mean.correction: _spread(root=False, with_mean=True),
        aten.std_mean.correction: _spread(root=True, with_mean=True),
    }
)


@rule(aten.linalg_vector_norm)
def vector_norm(x: Array, order: Number, dim: Sequence[int] | None, keepdim: bool, *, out: Template) -> Array:
    x, axes = x.astype(jnp.promote_types(x.dtype, opmath(out.dtype))), axes_of(x, dim)
    size = jnp.abs(x)
    if order == 0:
        norm = (x != 0).sum(axes, size.dtype)
    elif order == math.inf:
        norm = size.max(axes, initial=0)
    elif order == -math.inf:
        norm = size.min(axes, initial=math.inf)
    elif order == 1 or all(x.shape[axis] == 1 for axis in axes):
        norm = size.sum(axes)
    elif order == 2:
        norm = jnp.sqrt(_squared_size(x).sum(axes))
    else:
        norm = (size**order).sum(axes) ** (1 / order)
    return norm.reshape(out.shape)
