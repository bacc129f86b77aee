"""Finding values' places in sorted sequences."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_tpu.lowering.dtypes import convert, is_float
from torch_tpu.lowering.ops.indexing import checked_index, position_dtype
from torch_tpu.lowering.registry import Scalar, aten, rule


def bisect(sequence: Array, values: Array, right: bool) -> Array:
    """Searches the last dimension: of a vector for values of any shape, or of a batch for a batch of vectors."""
    length = sequence.shape[-1]
    queries = values.reshape(-1) if sequence.ndim == 1 else values

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low >> 1)
        found = jnp.take_along_axis(sequence, middle, -1, mode="clip")
        is_before = (found > queries if right else found >= queries) | (low == high)
        return jnp.where(is_before, low, middle + 1), jnp.where(is_before, middle, high)

    start = jnp.zeros(queries.shape, position_dtype(length))
    if length:
        start = lax.fori_loop(0, length.bit_length(), halve, (start, start + length))[0]
    return start.reshape(values.shape)


def _search_meta(
    sequence: torch.Tensor, values: Any, *, out_int32: bool, right: bool, side: str | None = None, sorter: Any = None
) -> torch.Tensor:
    is_tensor = isinstance(values, torch.Tensor)
    shape = values.shape if is_tensor else torch.Size()
    if side not in (None, "left", "right"):
        raise RuntimeError(f"torch.searchsorted(): side can only be 'left' or 'right' but got {side}")
    if right and side == "left":
        raise RuntimeError("torch.searchsorted(): side and right can't be set to opposites")
    if sequence.dim() != 1 and (sequence.dim() != len(shape) or not shape or sequence.shape[:-1] != shape[:-1]):
        raise RuntimeError(
            "torch.searchsorted(): boundaries tensor should be 1 dimension or the first N-1 dimensions of boundaries "
            f"tensor and input value tensor must match, but got {list(sequence.shape)} and {list(shape)}"
        )
    if sorter is not None and (sorter.shape != sequence.shape or sorter.dtype is not torch.int64):
        raise RuntimeError(
            f"torch.searchsorted(): sorter must be a long tensor of the boundaries' shape, {list(sequence.shape)}, "
            f"but got {sorter.dtype}{list(sorter.shape)}"
        )
    if torch.result_type(sequence, values).is_complex:
        raise NotImplementedError("torch.searchsorted(): complex numbers have no order")
    return torch.empty(shape, dtype=torch.int32 if out_int32 else torch.int64, device="meta")


@rule(aten.searchsorted, meta=_search_meta)
def searchsorted(
    sequence: Array, values: Scalar, *, out_int32: bool, right: bool, side: str | None, sorter: Array | None
) -> Array:
    values = jnp.asarray(values)
    if sorter is not None and sorter.size:
        sequence = jnp.take_along_axis(sequence, checked_index(sorter, sequence.shape[-1], RuntimeError), -1)
    # As in any promotion, a single value counts only if it is of a higher kind.
    counts = values.ndim or sequence.dtype == jnp.bool_ or is_float(values.dtype) > is_float(sequence.dtype)
    dtype = jnp.promote_types(sequence.dtype, values.dtype) if counts else sequence.dtype
    return bisect(convert(sequence, dtype), convert(values, dtype), right or side == "right")


def _bucketize_meta(values: Any, boundaries: torch.Tensor, **options: Any) -> torch.Tensor:
    if boundaries.dim() != 1:
        raise RuntimeError(f"boundaries tensor must be 1 dimension, but got dim({boundaries.dim()})")
    return _search_meta(boundaries, values, **options)


@rule(aten.bucketize, meta=_bucketize_meta)
def bucketize(values: Scalar, boundaries: Array, *, out_int32: bool, right: bool) -> Array:
    return searchsorted(boundaries, values, out_int32=out_int32, right=right, side=None, sorter=None)
