"""Gathers. XLA clamps an index that is out of range, so each is checked."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from jax.typing import DTypeLike

from torch_tpu.lowering.context import fail_if
from torch_tpu.lowering.dtypes import widen
from torch_tpu.lowering.registry import Template, aten, rule


def position_dtype(size: int) -> DTypeLike:
    """32 bits where they are enough to count that far: a TPU has no wider integers of its own."""
    return jnp.int32 if size < 2**31 else jnp.int64


def checked_index(index: Array, size: int, error: type[Exception] = IndexError, wrap: bool = False) -> Array:
    """The index within [0, size). With `wrap`, a negative one counts from the end."""
    index = index.astype(jnp.int64)
    fail_if((index < (-size if wrap else 0)) | (index >= size), error, f"index is out of range for size {size}")
    index = index.astype(position_dtype(size))
    return jnp.clip(jnp.where(index < 0, index + size, index) if wrap else index, 0, max(size - 1, 0))


def _not_empty(x: Array, dim: int) -> Array:
    """JAX refuses to gather from an empty dimension. Every index into one fails its check, so any data will do."""
    if x.shape[dim]:
        return x
    return jnp.zeros([1 if d == dim % x.ndim else size for d, size in enumerate(x.shape)], x.dtype)


def _take(x: Array, index: Array, dim: int) -> Array:
    return jnp.take(_not_empty(x, dim), checked_index(index, x.shape[dim]), dim, mode="clip")


def _index_select_meta(x: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    shape = list(x.shape or [1])
    if not -len(shape) <= dim < len(shape):
        raise IndexError(f"index_select(): Dimension out of range: got {dim} for a tensor of {x.dim()} dimensions")
    if index.dim() > 1:
        raise IndexError(f"index_select(): Index is supposed to be a vector, but has shape {list(index.shape)}")
    if index.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"index_select(): Expected dtype int32 or int64 for index, but got {index.dtype}")
    if x.dim() == 0 and index.numel() != 1:
        raise RuntimeError(f"index_select(): Index to scalar can have only 1 value, got {index.numel()} value(s)")
    shape[dim] = index.numel()
    return torch.empty(shape[: x.dim()], dtype=x.dtype, device="meta")


@rule(aten.index_select, meta=_index_select_meta)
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
    return jnp.take_along_axis(_not_empty(source, dim), positions, dim, mode="promise_in_bounds").reshape(index.shape)


def is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def check_mask_shape(x: torch.Tensor, dim: int, mask: torch.Tensor) -> None:
    if x.shape[dim : dim + mask.dim()] != mask.shape:
        raise IndexError(
            f"The shape of the mask {list(mask.shape)} does not match the shape of the indexed tensor "
            f"{list(x.shape)} at index {dim}"
        )


def has_no_mask(x: torch.Tensor, indices: Sequence[torch.Tensor | None], *_: Any) -> bool:
    return not any(map(is_mask, indices))


def subscript(x: Array, indices: Sequence[Array | None]) -> tuple[Array | slice, ...]:
    return tuple(
        slice(None) if index is None else checked_index(index, size, wrap=True)
        for index, size in zip(indices, x.shape, strict=False)
    )


@rule(aten.index.Tensor, when=has_no_mask)
def index(x: Array, indices: Sequence[Array | None]) -> Array:
    return x.at[subscript(x, indices)].get(mode="promise_in_bounds")


def _take_meta(x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    if index.dtype is not torch.int64:
        raise RuntimeError(f"take(): Expected a long tensor for index, but got {index.dtype}")
    if index.numel() and not x.numel():
        raise IndexError("take(): tried to take from an empty tensor")
    return torch.empty(index.shape, dtype=x.dtype, device="meta")


@rule(aten.take, meta=_take_meta)
def take(x: Array, index: Array) -> Array:
    return x.reshape(-1).at[checked_index(index, x.size, wrap=True)].get(mode="promise_in_bounds")
