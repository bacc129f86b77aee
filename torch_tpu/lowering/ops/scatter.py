"""Writing, or accumulating, at indices. XLA drops a write that is out of range, so each index is checked."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_tpu.lowering.context import fail_if
from torch_tpu.lowering.dtypes import convert, is_exact, widen
from torch_tpu.lowering.ops.arguments import check_fill
from torch_tpu.lowering.ops.indexing import check_mask_shape, checked_index, is_mask, position_dtype, subscript
from torch_tpu.lowering.ops.templates import like_input
from torch_tpu.lowering.registry import Scalar, Template, aten, rule

Indices = Sequence[torch.Tensor | None]

_METHODS = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "amin": "min"}
_BOOL_METHODS = {"add": "max", "multiply": "min"}


def _identity(method: str, dtype: Any) -> Any:
    if method in ("add", "multiply"):
        return method == "multiply"
    if dtype == jnp.bool_:
        return method == "min"
    low, high = (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max) if is_exact(dtype) else (-jnp.inf, jnp.inf)
    return high if method == "min" else low


def _combine(x: Array, places: Any, values: Scalar, reduce: str | None, include_self: bool = True) -> Array:
    """`x[places] = values`, or the reduction of all that lands on each place."""
    values = convert(values, x.dtype)
    if reduce is None:
        return x.at[places].set(values, mode="promise_in_bounds")
    method, x = _METHODS.get(reduce, reduce), widen(x)
    if x.dtype == jnp.bool_:
        method = _BOOL_METHODS.get(method, method)
    if not include_self:
        x = _combine(x, places, _identity(method, x.dtype), None)
    x = getattr(x.at[places], method)(widen(values), mode="promise_in_bounds")
    if reduce != "mean" or x.dtype == jnp.bool_:
        return x
    counts = jnp.maximum(_combine(jnp.full(x.shape, include_self, jnp.int32), places, 1, "sum"), 1)
    return x // counts if is_exact(x.dtype) else x / counts


@rule(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(
    x: Array, dim: int, index: Array, source: Scalar, *, reduce: str | None = None, include_self: bool = True
) -> Array:
    if not index.size:
        return x
    target, index, source = jnp.atleast_1d(x), jnp.atleast_1d(index), convert(source, x.dtype)
    dim %= target.ndim
    index = checked_index(index, target.shape[dim], RuntimeError)
    places = tuple(index if d == dim else lax.broadcasted_iota(index.dtype, index.shape, d) for d in range(index.ndim))
    values = source[tuple(map(slice, index.shape))] if source.ndim else source
    return _combine(target, places, values, reduce, include_self).reshape(x.shape)


@rule(aten.scatter_add)
def scatter_add(x: Array, dim: int, index: Array, source: Array) -> Array:
    return scatter(x, dim, index, source, reduce="sum")


@rule(aten.scatter_reduce)
def scatter_reduce(x: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool) -> Array:
    return scatter(x, dim, index, source, reduce=reduce, include_self=include_self)


@rule(aten.index_reduce)
def index_reduce(x: Array, dim: int, index: Array, source: Array, reduce: str | None, *, include_self: bool) -> Array:
    target = jnp.atleast_1d(x)
    places = (slice(None),) * (dim % target.ndim) + (checked_index(index.reshape(-1), target.shape[dim]),)
    return _combine(target, places, source, reduce, include_self).reshape(x.shape)


@rule(aten.index_add)
def index_add(x: Array, dim: int, index: Array, source: Array, *, alpha: Scalar) -> Array:
    source = widen(source)
    return index_reduce(widen(x), dim, index, convert(alpha, source.dtype) * source, "sum", include_self=True)


@rule(aten.index_copy)
def index_copy(x: Array, dim: int, index: Array, source: Array) -> Array:
    return index_reduce(x, dim, index, source, None, include_self=True)


def _index_fill_meta(x: torch.Tensor, dim: int, index: torch.Tensor, value: Any) -> torch.Tensor:
    if index.dtype is not torch.int64:
        raise IndexError(f"index_fill_(): Expected dtype int64 for index, but got {index.dtype}")
    if index.dim() > 1:
        raise RuntimeError(f"index_fill_(): Index has to be a vector/scalar, but has shape {list(index.shape)}")
    if not -max(x.dim(), 1) <= dim < max(x.dim(), 1):
        raise IndexError(f"index_fill_(): Dimension out of range: got {dim} for a tensor of {x.dim()} dimensions")
    check_fill(x, value)
    return like_input(x)


@rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor, meta=_index_fill_meta)
def index_fill(x: Array, dim: int, index: Array, value: Scalar) -> Array:
    target = jnp.atleast_1d(x)
    places = subscript(target, [None] * (dim % target.ndim) + [index.reshape(-1)])
    return _combine(target, places, value, None).reshape(x.shape)


def _put_meta(x: torch.Tensor, index: torch.Tensor, source: torch.Tensor, accumulate: bool) -> torch.Tensor:
    if index.dtype is not torch.int64 or source.dtype is not x.dtype:
        raise RuntimeError(
            f"put_(): Expected an int64 index and a {x.dtype} source, but got {index.dtype} and {source.dtype}"
        )
    if index.numel() != source.numel():
        raise IndexError(f"put_(): The source has {source.numel()} elements, but the index has {index.numel()}")
    if index.numel() and not x.numel():
        raise IndexError("put_(): Tried to put elements into an empty tensor")
    return like_input(x)


@rule(aten.put, meta=_put_meta)
def put(x: Array, index: Array, source: Array, accumulate: bool) -> Array:
    return index_put(x.reshape(-1), [index.reshape(-1)], source.reshape(-1), accumulate).reshape(x.shape)


def _needs_no_count(x: torch.Tensor, indices: Indices, values: Any, *_: Any) -> bool:
    """There is no mask, or a mask alone, and all that it selects gets the same values."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if not any(is_mask(index) for _, index in given):
        return True
    dim, mask = given[0]
    after = x.dim() - dim - mask.dim()
    return len(given) == 1 and (after < 0 or values.dim() <= after or values.size(-after - 1) == 1)


def _index_put_meta(x: torch.Tensor, indices: Indices, values: torch.Tensor, *_: Any) -> torch.Tensor:
    stand_ins: list[torch.Tensor | None] = []
    for index in indices:
        if index is not None and is_mask(index):
            check_mask_shape(x, len(stand_ins), index)
            stand_ins += [torch.empty(int(index.numel() > 0), dtype=torch.int64, device="meta")] * index.dim()
        else:
            stand_ins.append(None if index is None else like_input(index))
    if len(stand_ins) > x.dim():
        raise IndexError(f"too many indices for tensor of dimension {x.dim()} (got {len(stand_ins)})")
    try:
        shape = aten.index.Tensor(like_input(x), stand_ins).shape if stand_ins else x.shape
    except RuntimeError as error:
        raise IndexError(str(error)) from None
    if values.dim() > len(shape) or any(a not in (1, b) for a, b in zip(values.shape[::-1], shape[::-1], strict=False)):
        raise RuntimeError(
            f"shape mismatch: value tensor of shape {list(values.shape)} cannot be broadcast to indexing result of "
            f"shape {list(shape)}"
        )
    if values.dtype is not x.dtype and (values.numel() != 1 or not any(map(is_mask, indices))):
        raise RuntimeError(
            f"Index put requires the source and destination dtypes match, got {x.dtype} for the destination and "
            f"{values.dtype} for the source."
        )
    return like_input(x)


@rule(aten.index_put.default, aten._index_put_impl.default, meta=_index_put_meta, when=_needs_no_count)
def index_put(x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool, *_: Any) -> Array:
    dim, first = next((dim, index) for dim, index in enumerate(indices) if index is not None)
    if first.dtype not in (jnp.bool_, jnp.uint8):
        return _combine(x, subscript(x, indices), values, "sum" if accumulate else None)
    after = x.ndim - dim - first.ndim
    values = convert(values, x.dtype)
    if values.ndim > after:
        split = values.ndim - after
        values = values.reshape(values.shape[: split - 1] + (1,) * first.ndim + values.shape[split:])
    return jnp.where(first.reshape(first.shape + (1,) * after), x + values if accumulate else values, x)


def _masked_scatter_meta(x: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if mask.dtype is not torch.bool:
        raise RuntimeError(f"masked_scatter_ only supports boolean masks, but got mask with dtype {mask.dtype}")
    if source.dtype is not x.dtype:
        raise RuntimeError(
            f"masked_scatter: expected self and source to have same dtypes but got {x.dtype} and {source.dtype}"
        )
    return torch.empty(torch.broadcast_shapes(x.shape, mask.shape), dtype=x.dtype, device="meta")


def _ranks(mask: Array) -> Array:
    """For each true element, how many come before it."""
    return (jnp.cumsum(mask.reshape(-1), dtype=position_dtype(mask.size)) - 1).reshape(mask.shape)


@rule(aten.masked_scatter, meta=_masked_scatter_meta)
def masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    ranks = _ranks(mask)
    fail_if(ranks >= source.size, RuntimeError, f"the mask selects more than the source's {source.size} elements")
    return jnp.where(mask, jnp.take(source.reshape(-1), ranks, mode="clip"), x) if source.size else x


@rule(aten.masked_scatter_backward)
def masked_scatter_backward(grad: Array, mask: Array, sizes: Sequence[int], *, out: Template) -> Array:
    grad, mask = jnp.broadcast_arrays(grad, mask)
    places = jnp.where(mask, _ranks(mask), out.size)
    return jnp.zeros(out.size, grad.dtype).at[places].set(grad, mode="drop").reshape(out.shape)
