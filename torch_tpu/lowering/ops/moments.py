"""Variances and norms."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from torch_tpu.lowering.dtypes import is_complex, opmath, widen
from torch_tpu.lowering.ops.reduction import Dims, axes_of
from torch_tpu.lowering.registry import Number, Template, aten, rule, rules


def _squared_size(x: Array) -> Array:
    return x.real * x.real + x.imag * x.imag if is_complex(x.dtype) else x * x


def _spread(root: bool, with_mean: bool) -> Callable[..., Any]:
    def spread(x: Array, dim: Dims, *, correction: float | None, keepdim: bool) -> Any:
        x, axes = widen(x), axes_of(x, dim)
        freedom = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
        mean = x.mean(axes, keepdims=True)
        # Adding what is left over undoes the mean's rounding, so that equal elements have no variance at all.
        rest = (x - mean).mean(axes, keepdims=True)
        mean = jnp.where(jnp.isfinite(rest), mean + rest, mean)
        variance = _squared_size(x - mean).sum(axes, keepdims=keepdim) / max(freedom, 0)
        result = jnp.sqrt(variance) if root else variance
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
