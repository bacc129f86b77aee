"""Distances between all pairs of rows."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import torch
from jax import Array

from torch_tpu.lowering.dtypes import widen
from torch_tpu.lowering.ops.arguments import check_same_dtype
from torch_tpu.lowering.ops.blocks import map_in_blocks
from torch_tpu.lowering.ops.templates import like_second
from torch_tpu.lowering.registry import aten, rule


def _map_rows(function: Callable[..., Array], a: Array, b: Array, *matrices: Array) -> Array:
    """Calls the function with each row of `a` less all the rows of `b`, and with that row of the other matrices."""

    def of_row(rows: list[Array]) -> Array:
        return function(rows[0][..., None, :] - widen(b), *(row[..., None] for row in rows[1:]))

    elements = math.prod(jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:])
    return jnp.moveaxis(map_in_blocks(of_row, [jnp.moveaxis(widen(x), -2, 0) for x in (a, *matrices)], elements), 0, -2)


def _norm(difference: Array, p: float) -> Array:
    size = jnp.abs(difference)
    if p == 0:
        return jnp.minimum(jnp.ceil(size), 1).sum(-1)  # A count that NaN passes through.
    if p == 1:
        return size.sum(-1)
    if p == 2:
        return jnp.sqrt(jnp.square(size).sum(-1))
    return size.max(-1, initial=0) if p == math.inf else (size**p).sum(-1) ** (1 / p)


@rule(aten._cdist_forward, check=check_same_dtype)
def cdist(a: Array, b: Array, p: float, compute_mode: int | None = None) -> Array:
    return _map_rows(lambda difference: _norm(difference, p), a, b)


@rule(aten._cdist_backward)
def cdist_backward(grad: Array, a: Array, b: Array, p: float, distances: Array) -> Array:
    if p == 0:
        return jnp.zeros((), a.dtype)

    def of_row(difference: Array, grad: Array, distance: Array) -> Array:
        if p == 1:
            slope = jnp.sign(difference)
        elif p == math.inf:
            slope = jnp.where(jnp.abs(difference).astype(a.dtype) == distance, jnp.sign(difference), 0)
        else:
            slope = difference / distance
            if p != 2:
                slope = jnp.sign(slope) * jnp.abs(slope) ** (p - 1)
            slope = jnp.where((distance == 0) | (difference == 0), 0, slope)
        return (grad * slope).sum(-2)

    return _map_rows(of_row, a, b, grad, distances)


def _pair_positions(count: int) -> Array:
    """Where pdist puts the distance between rows i and j, for i < j. The other positions are past its end."""
    i, j = jnp.indices((count, count), jnp.int32 if count * count < 2**30 else jnp.int64, sparse=True)
    return jnp.where(i < j, i * (2 * count - i - 1) // 2 + j - i - 1, count * count)


def _pdist_meta(x: torch.Tensor, p: float) -> torch.Tensor:
    return torch.empty(math.comb(x.shape[0], 2), dtype=x.dtype, device="meta")


@rule(aten._pdist_forward, meta=_pdist_meta)
def pdist(x: Array, p: float) -> Array:
    square = cdist(x, x, p)
    return jnp.zeros(math.comb(len(x), 2), square.dtype).at[_pair_positions(len(x))].set(square, mode="drop")


@rule(aten._pdist_backward, meta=like_second)
def pdist_backward(grad: Array, x: Array, p: float, distances: Array) -> Array:
    def square(condensed: Array) -> Array:
        upper = condensed.at[_pair_positions(len(x))].get(mode="fill", fill_value=0)
        return upper + upper.T

    return cdist_backward(square(grad), x, x, p, square(distances)) if grad.size else jnp.zeros_like(x)
