"""Histograms."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch_tpu.lowering.context import fail_if
from torch_tpu.lowering.dtypes import convert, widen
from torch_tpu.lowering.ops.factories import evenly_spaced
from torch_tpu.lowering.ops.indexing import position_dtype
from torch_tpu.lowering.ops.searching import bisect
from torch_tpu.lowering.registry import Scalar, aten, decomposition, rule

Weight = torch.Tensor | None


def _check_range(low: float, high: float) -> None:
    if not (math.isfinite(low) and math.isfinite(high) and low <= high):
        raise RuntimeError(f"A histogram's range must be finite and in order, but got [{low}, {high}]")


def _histc_meta(x: torch.Tensor, bins: int, low: float, high: float) -> torch.Tensor:
    if bins <= 0:
        raise RuntimeError(f"torch.histc(): bins must be > 0, but got {bins}")
    if low != high:
        _check_range(low, high)
    if x.is_complex() or x.dtype is torch.bool:
        raise NotImplementedError(f"torch.histc() cannot count {x.dtype}")
    return torch.empty(bins, dtype=x.dtype, device="meta")


@rule(aten.histc, meta=_histc_meta)
def histc(x: Array, bins: int, low: Scalar, high: Scalar) -> Array:
    """Also takes integers, as on a GPU: mixture-of-experts models count their tokens with it."""
    values = x.reshape(-1).astype(jnp.float64 if x.dtype == jnp.float64 else jnp.float32)
    low, high = convert(low, values.dtype), convert(high, values.dtype)
    if x.size:
        low, high = jnp.where(low == high, values.min(), low), jnp.where(low == high, values.max(), high)
    low, high = low - (low == high), high + (low == high)
    fail_if(
        ~jnp.isfinite(low) | ~jnp.isfinite(high) | (low > high),
        RuntimeError,
        "the range is not finite, or not in order",
    )
    places = jnp.minimum(((values - low) * bins / (high - low)).astype(jnp.int32), bins - 1)
    places = jnp.where((values >= low) & (values <= high), places, bins)
    return jnp.zeros(bins, position_dtype(x.size)).at[places].add(1, mode="drop")


def _check_points(x: torch.Tensor, bins: Sequence[int], weight: Weight) -> None:
    if x.dim() < 2 or len(bins) != x.size(-1):
        raise RuntimeError(
            "histogramdd: The size of bins must be equal to the innermost dimension of an input of 2 or more "
            f"dimensions, but got {len(bins)} for shape {list(x.shape)}"
        )
    if not x.is_floating_point():
        raise NotImplementedError(f"torch.histogram() cannot count {x.dtype}")
    if any(count <= 0 for count in bins):
        raise RuntimeError(f"torch.histogram(): bins must be > 0, but got {list(bins)}")
    if weight is not None and (weight.dtype is not x.dtype or (weight.shape or (1,)) != x.shape[:-1]):
        raise RuntimeError(
            f"torch.histogramdd: weight must be {x.dtype}{list(x.shape[:-1])}, "
            f"but got {weight.dtype}{list(weight.shape)}"
        )


def _edges_meta(x: torch.Tensor, bins: Sequence[int], *, range: Any, weight: Weight, density: bool) -> list[Any]:
    _check_points(x, bins, weight)
    if range is not None:
        if len(range) != 2 * len(bins):
            raise RuntimeError(f"torch.histogramdd: range should have {2 * len(bins)} elements, but got {len(range)}")
        for low, high in zip(range[::2], range[1::2], strict=True):
            _check_range(low, high)
    return [torch.empty(count + 1, dtype=x.dtype, device="meta") for count in bins]


@rule(aten._histogramdd_bin_edges, meta=_edges_meta)
def bin_edges(
    x: Array, bins: Sequence[int], *, range: Sequence[float] | None, weight: Any, density: bool
) -> list[Array]:
    points = widen(x).reshape(-1, len(bins))
    if range is not None:
        low, high = jnp.asarray(range, points.dtype).reshape(-1, 2).T
    elif x.size:
        fail_if(~jnp.isfinite(x), RuntimeError, "the range of the input is not finite")
        low, high = points.min(0), points.max(0)
    else:
        low, high = jnp.zeros(len(bins), points.dtype), jnp.ones(len(bins), points.dtype)
    margin = (low == high).astype(points.dtype) / 2
    return [evenly_spaced(a, b, count + 1) for a, b, count in zip(low - margin, high + margin, bins, strict=True)]


def _counts_meta(x: torch.Tensor, edges: Sequence[torch.Tensor], *, weight: Weight, density: bool) -> torch.Tensor:
    if any(edge.dim() != 1 or edge.dtype is not x.dtype for edge in edges):
        raise RuntimeError(f"torch.histogramdd: each bins tensor should be a vector of the input's dtype, {x.dtype}")
    bins = [len(edge) - 1 for edge in edges]
    _check_points(x, bins, weight)
    return torch.empty(bins, dtype=x.dtype, device="meta")


@rule(aten._histogramdd_from_bin_tensors, meta=_counts_meta)
def bin_counts(x: Array, edges: Sequence[Array], *, weight: Array | None, density: bool) -> Array:
    places = []
    for column, edge in zip(x.reshape(-1, len(edges)).T, edges, strict=True):
        place = jnp.minimum(bisect(edge, column, right=True), len(edge) - 1) - 1  # The last bin has both its edges.
        places.append(jnp.where((column >= edge[0]) & (column <= edge[-1]), place, len(edge)))
    counts = widen(jnp.zeros([len(edge) - 1 for edge in edges], x.dtype))
    counts = counts.at[tuple(places)].add(1 if weight is None else widen(weight).reshape(-1), mode="drop")
    if density:
        counts /= counts.sum()
        for widths in jnp.meshgrid(*(jnp.diff(widen(edge)) for edge in edges), indexing="ij", sparse=True):
            counts /= widths
    return counts


@decomposition(aten._histogramdd_from_bin_cts)
def even_bin_counts(x: torch.Tensor, bins: Sequence[int], *, range: Any, **options: Any) -> torch.Tensor:
    return aten._histogramdd_from_bin_tensors(x, aten._histogramdd_bin_edges(x, bins, range=range), **options)


@decomposition(aten.histogram.bins_tensor)
def histogram(x: torch.Tensor, edges: torch.Tensor, *, weight: Weight, density: bool) -> tuple[torch.Tensor, ...]:
    weight = None if weight is None else weight.reshape(-1)
    return aten._histogramdd_from_bin_tensors(x.reshape(-1, 1), [edges], weight=weight, density=density), edges.clone()


@decomposition(aten.histogram.bin_ct)
def even_histogram(x: torch.Tensor, bins: int, *, range: Any, **options: Any) -> tuple[torch.Tensor, ...]:
    return histogram(x, aten._histogramdd_bin_edges(x.reshape(-1, 1), [bins], range=range)[0], **options)
