"""Random draws. ATen's rand, randn and their kin are `empty` and then one of these in place."""

from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

from torch_tpu.lowering.context import fail_if
from torch_tpu.lowering.dtypes import convert, opmath, widen
from torch_tpu.lowering.ops.factories import like_input
from torch_tpu.lowering.registry import Scalar, Template, aten, rule


@rule(aten.uniform, meta=like_input)
def uniform(x: Template, low: Scalar, high: Scalar, *, rng: Array) -> Array:
    dtype = opmath(x.dtype)
    low, high = convert(low, dtype), convert(high, dtype)
    values = convert(low + (high - low) * jax.random.uniform(rng, x.shape, dtype), x.dtype)
    return jnp.where(values == convert(high, x.dtype), convert(low, x.dtype), values)  # Rounding must not reach `high`.


@rule(aten.normal_functional, meta=like_input)
def normal(x: Template, mean: Scalar, std: Scalar, *, rng: Array) -> Array:
    return jax.random.normal(rng, x.shape, opmath(x.dtype)) * std + mean


@rule(aten.bernoulli.p, aten.bernoulli.Tensor, meta=like_input)
def bernoulli(x: Template, p: Scalar, *, rng: Array) -> Array:
    return jax.random.uniform(rng, x.shape, jnp.float32) < p


def _dropout_meta(x: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return like_input(x), torch.empty_like(x, dtype=torch.bool, device="meta")


@rule(aten.native_dropout, meta=_dropout_meta)
def dropout(x: Array, p: Scalar, train: bool | None, *, rng: Array) -> tuple[Array, Array | bool]:
    if train is False:
        return x, True
    keep = jax.random.uniform(rng, x.shape, jnp.float32) >= p
    return widen(x) * keep * jnp.where(p == 1, 0, 1 / jnp.asarray(1 - p)), keep


@rule(aten.native_dropout_backward)
def dropout_backward(grad: Array, keep: Array, scale: Scalar) -> Array:
    return widen(grad) * keep * scale


@rule(aten.multinomial)
def multinomial(weights: Array, count: int, replacement: bool, *, rng: Array) -> Array:
    weights = widen(weights)
    invalid = ~jnp.isfinite(weights) | (weights < 0)
    fail_if(invalid, RuntimeError, "probability tensor contains either `inf`, `nan` or element < 0")
    fail_if(weights.sum(-1) == 0, RuntimeError, "invalid multinomial distribution (sum of probabilities <= 0)")
    if replacement and count > 1:
        totals = jnp.cumsum(jnp.atleast_2d(weights), -1)
        points = (1 - jax.random.uniform(rng, (len(totals), count), totals.dtype)) * totals[:, -1:]
        return jax.vmap(jnp.searchsorted)(totals, points).reshape(*weights.shape[:-1], count)
    scores = jnp.log(weights) + jax.random.gumbel(rng, weights.shape, weights.dtype)
    return scores.argmax(-1, keepdims=True) if count == 1 else jax.lax.top_k(scores, count)[1]
