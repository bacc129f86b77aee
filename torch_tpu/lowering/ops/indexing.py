"""Gathers and scatters. XLA clamps an index that is out of range, so each is checked."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_tpu.lowering.context import fail_if
from torch_tpu.lowering.dtypes import convert, widen
from torch_tpu.lowering.registry import Scalar, Template, aten, rule


def checked_index(index: Array, size: int, error: type[Exception] = IndexError, wrap: bool = False) -> Array:
    """The index within [0, size), in 32 bits where they are enough: a TPU has no wider integers of its own."""
    index = index.astype(jnp.int64)
    fail_if((index < (-size if wrap else 0)) | (index >= size), error, f"index is out of range for size {size}")
    index = index.astype(jnp.int32 if size < 2**31 else jnp.int64)
    return jnp.clip(jnp.where(index < 0, index + size, index) if wrap else index, 0, max(size - 1, 0))


def _take(x: Array, index: Array, dim: int) -> Array:
    return jnp.take(x, checked_index(index, x.shape[dim]), dim, mode="clip")


@rule(aten.index_select)
def index_select(x: Array, dim: int, index: Array, *, out: Template) -> Array:
    return _take(jnp.atleast_1d(x), index.reshape(-1), dim).reshape(out.shape)


@rule(aten.embedding)
def embedding(weight: Array, indices: Array, *_: Any) -> Array:
    return _take(weight, indices, 0)


@rule(aten.embedding_dense_backward)
def embedding_backward(grad: Array, indices: Array, count: int, padding_idx: int, scale_grad_by_freq: bool) -> Array:
    rows, grad = checked_index(indices.reshape(-1), count), widen(grad).reshape(indices.size, grad.shape[-1])
    if scale_grad_by_freq:
        grad = grad / jnp.zeros(count, grad.dtype).at[rows].add(1)[rows, None]
    if padding_idx >= 0:
        grad = jnp.where(rows[:, None] == padding_idx, 0, grad)
    return jnp.zeros((count, grad.shape[1]), grad.dtype).at[rows].add(grad, mode="promise_in_bounds")


@rule(aten.gather)
def gather(x: Array, dim: int, index: Array, *, sparse_grad: bool) -> Array:
    source, positions = jnp.atleast_1d(x), jnp.atleast_1d(index)
    dim %= source.ndim
    source = source[tuple(slice(None if d == dim else size) for d, size in enumerate(positions.shape))]
    positions = checked_index(positions, source.shape[dim], RuntimeError)
    return jnp.take_along_axis(source, positions, dim, mode="promise_in_bounds").reshape(index.shape)


def _coordinates(x: Array, dim: int, index: Array) -> tuple[Array, ...]:
    index = checked_index(index, x.shape[dim], RuntimeError)
    return tuple(
        index if d == dim % x.ndim else lax.broadcasted_iota(index.dtype, index.shape, d) for d in range(x.ndim)
    )


@rule(aten.scatter.src, aten.scatter.value)
def scatter(x: Array, dim: int, index: Array, source: Scalar) -> Array:
    if not index.size:
        return x
    target, index, source = jnp.atleast_1d(x), jnp.atleast_1d(index), convert(source, x.dtype)
    values = source[tuple(map(slice, index.shape))] if source.ndim else source
    return target.at[_coordinates(target, dim, index)].set(values, mode="promise_in_bounds").reshape(x.shape)


def _has_no_mask(x: torch.Tensor, indices: Sequence[torch.Tensor | None], *_: Any) -> bool:
    return all(index is None or index.dtype not in (torch.bool, torch.uint8) for index in indices)


def _subscript(x: Array, indices: Sequence[Array | None]) -> tuple[Array | slice, ...]:
    return tuple(
        slice(None) if index is None else checked_index(index, size, wrap=True)
        for index, size in zip(indices, x.shape, strict=False)
    )


@rule(aten.index.Tensor, when=_has_no_mask)
def index(x: Array, indices: Sequence[Array | None]) -> Array:
    return x.at[_subscript(x, indices)].get(mode="promise_in_bounds")
