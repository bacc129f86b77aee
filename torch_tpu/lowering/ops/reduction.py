"""Reductions."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from torch_tpu.lowering.dtypes import convert, widen
from torch_tpu.lowering.registry import Template, aten, rule, rules

Dims = int | Sequence[int] | None


def axes_of(x: Array, dim: Dims) -> tuple[int, ...]:
    """No dims, or an empty list, stand for all. A 0-d tensor accepts dim 0, and has none."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return tuple(d % x.ndim for d in dims) if x.ndim else ()


def _accumulating(reduce: Callable[..., Array]) -> Callable[..., Array]:
    def reduction(x: Array, dim: Dims = None, keepdim: bool = False, *, out: Template) -> Array:
        x = widen(convert(x, out.dtype))
        return reduce(x, axes_of(x, dim), dtype=x.dtype).reshape(out.shape)

    return reduction


def _selecting(reduce: Callable[..., Array]) -> Callable[..., Array]:
    def reduction(x: Array, dim: Dims = None, keepdim: bool = False, *, out: Template) -> Array:
        return reduce(x, axes_of(x, dim)).reshape(out.shape)

    return reduction


def _truth(reduce: Callable[..., Array]) -> Callable[..., Array]:
    def reduction(x: Array, dim: Dims = None, keepdim: bool = False, *, out: Template) -> Array:
        return reduce(x != 0, () if dim == [] else axes_of(x, dim)).reshape(out.shape)

    return reduction


def _position(find: Callable[..., Array]) -> Callable[..., Array]:
    def reduction(x: Array, dim: int | None = None, keepdim: bool = False, *, out: Template) -> Array:
        return find(jnp.atleast_1d(x), dim).reshape(out.shape)

    return reduction


def _with_position(reduce: Callable[..., Array], find: Callable[..., Array]) -> Callable[..., Any]:
    def reduction(x: Array, dim: int, keepdim: bool, *, out: Sequence[Template]) -> list[Array]:
        return [function(jnp.atleast_1d(x), dim).reshape(out[0].shape) for function in (reduce, find)]

    return reduction


rules(
    {
        aten.sum.dim_IntList: _accumulating(jnp.sum),
        aten.prod: _accumulating(jnp.prod),
        aten.mean.dim: _accumulating(jnp.mean),
        (aten.amax, aten.max.default): _selecting(jnp.max),
        (aten.amin, aten.min.default): _selecting(jnp.min),
        aten.all: _truth(jnp.all),
        aten.any: _truth(jnp.any),
        aten.argmax: _position(jnp.argmax),
        aten.argmin: _position(jnp.argmin),
        aten.max.dim: _with_position(jnp.max, jnp.argmax),
        aten.min.dim: _with_position(jnp.min, jnp.argmin),
    }
)


@rule(aten.cumsum)
def cumsum(x: Array, dim: int, *, out: Template) -> Array:
    x = jnp.atleast_1d(widen(convert(x, out.dtype)))
    return jnp.cumsum(x, dim, dtype=x.dtype).reshape(out.shape)
