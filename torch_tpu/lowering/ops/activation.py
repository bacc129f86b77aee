"""Activations whose decompositions would be slow or would take a number as a constant."""

import jax
import jax.numpy as jnp
from jax import Array

from torch_tpu.lowering.dtypes import widen
from torch_tpu.lowering.registry import Promotion, aten, rule


@rule(aten.relu)
def relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


@rule(aten.gelu, promote=Promotion.OPMATH)
def gelu(x: Array, *, approximate: str) -> Array:
    if approximate == "tanh":
        return jax.nn.gelu(x, approximate=True)
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


@rule(aten._softmax)
def softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    return jax.nn.softmax(jnp.atleast_1d(widen(x)), dim).reshape(x.shape)


@rule(aten._log_softmax)
def log_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    return jax.nn.log_softmax(jnp.atleast_1d(widen(x)), dim).reshape(x.shape)
