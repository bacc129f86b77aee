"""Normalisations. Their backward passes, and the other kinds, are PyTorch's decompositions."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from torch_tpu.lowering.dtypes import widen
from torch_tpu.lowering.registry import aten, rule


@rule(aten.native_layer_norm)
def layer_norm(
    x: Array, shape: Sequence[int], weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, Array, Array]:
    x, axes = widen(x), tuple(range(-len(shape), 0))
    mean = x.mean(axes, keepdims=True)
    scale = lax.rsqrt(jnp.square(x - mean).mean(axes, keepdims=True) + eps)
    y = (x - mean) * scale
    y = y if weight is None else y * widen(weight)
    return y if bias is None else y + widen(bias), mean, scale
