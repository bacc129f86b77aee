"""Reductions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax
from jax.typing import DTypeLike

from torch_tpu.lowering.dtypes import convert, is_exact, widen
from torch_tpu.lowering.registry import Template, aten, decomposition, rule, rules

Dims = int | Sequence[int] | None


def axes_of(x: Array | Template, dim: Dims) -> tuple[int, ...]:
    """No dims, or an empty list, stand for all. A 0-d tensor accepts dim 0, and has none."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return tuple(d % x.ndim for d in dims) if x.ndim else ()


def _accumulating(reduce: Callable[..., Array]) -> Callable[..., Array]:
    def reduction(x: Array, dim: Dims = None, keepdim: bool = False, *, out: Template) -> Array:
        x = widen(convert(x, out.dtype))
        return reduce(x, axes_of(x, dim), dtype=x.dtype).reshape(out.shape)

    return reduction


def _mean(x: Array, axes: Sequence[int], dtype: DTypeLike) -> Array:
    return x.sum(axes, dtype) / math.prod(x.shape[axis] for axis in axes)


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
        aten.mean.dim: _accumulating(_mean),
        aten.amax: _selecting(jnp.max),
        aten.amin: _selecting(jnp.min),
        aten.all: _truth(jnp.all),
        aten.any: _truth(jnp.any),
        aten.argmax: _position(jnp.argmax),
        aten.argmin: _position(jnp.argmin),
        aten.max.dim: _with_position(jnp.max, jnp.argmax),
        aten.min.dim: _with_position(jnp.min, jnp.argmin),
    }
)


def _check_has_elements(x: torch.Tensor) -> None:
    if x.numel() == 0:
        raise RuntimeError("max() and min() of a tensor with no elements need a dim to reduce.")


rules({aten.max.default: _selecting(jnp.max), aten.min.default: _selecting(jnp.min)}, check=_check_has_elements)


def _check_nansum(x: torch.Tensor, *_: Any, **__: Any) -> None:
    if x.is_complex():
        raise RuntimeError("nansum does not support complex inputs")


@rule(aten.nansum, check=_check_nansum)
def nansum(x: Array, dim: Dims, keepdim: bool, *, out: Template) -> Array:
    return _accumulating(jnp.sum)(jnp.where(jnp.isnan(x), jnp.zeros_like(x), x), dim, out=out)


@rule(aten.aminmax)
def aminmax(x: Array, *, dim: int | None, keepdim: bool, out: Sequence[Template]) -> list[Array]:
    return [_selecting(reduce)(x, dim, out=out[0]) for reduce in (jnp.min, jnp.max)]


@decomposition(aten._aminmax)
def deprecated_aminmax(x: torch.Tensor, dim: int | None = None, keepdim: bool = False) -> Sequence[torch.Tensor]:
    return torch.aminmax(x, dim=dim, keepdim=keepdim)


def _check_hash(x: torch.Tensor, dim: Dims, *, keepdim: bool, mode: int) -> None:
    if mode != 0 or x.is_complex():
        raise RuntimeError(f"hash_tensor takes a real tensor and mode 0, but got {x.dtype} and mode {mode}")


def _double_bits(x: Array) -> Array:
    """The bits that a float has as a float64. A TPU's float64 is a pair of floats, and cannot be asked."""
    if x.dtype == jnp.float64:
        return lax.bitcast_convert_type(x, jnp.uint64)
    bits = lax.bitcast_convert_type(widen(x), jnp.uint32).astype(jnp.uint64)
    exponent, fraction = bits >> 23 & 0xFF, bits & 0x7FFFFF
    # A subnormal float32 is a normal float64.
    shift = jnp.where(exponent == 0, lax.clz(fraction.astype(jnp.uint32)).astype(jnp.uint64) - 8, 0)
    rebiased = jnp.where(exponent == 0, jnp.where(fraction == 0, 0, 897 - shift), exponent + 896)
    return bits >> 31 << 63 | jnp.where(exponent == 0xFF, 0x7FF, rebiased) << 52 | (fraction << shift & 0x7FFFFF) << 29


@rule(aten.hash_tensor, check=_check_hash)
def hash_tensor(x: Array, dim: Dims, *, keepdim: bool, mode: int, out: Template) -> Array:
    bits = x.astype(jnp.uint64) if is_exact(x.dtype) else _double_bits(x)
    low, high = (lax.reduce_xor(half.astype(jnp.uint32), axes_of(x, dim)) for half in (bits, bits >> 32))
    return (high.astype(jnp.uint64) << 32 | low).reshape(out.shape)
