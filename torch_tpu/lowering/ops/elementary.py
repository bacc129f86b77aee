"""Pointwise functions of one argument."""

import jax.numpy as jnp
from jax import Array, lax

from torch_tpu.lowering.dtypes import is_exact
from torch_tpu.lowering.registry import Promotion, aten, rule, rules

rules(
    {
        aten.sin: lax.sin,
        aten.cos: lax.cos,
        aten.tan: lax.tan,
        aten.tanh: lax.tanh,
        aten.exp: lax.exp,
        aten.expm1: lax.expm1,
        aten.log: lax.log,
        aten.log1p: lax.log1p,
        aten.sqrt: lax.sqrt,
        aten.rsqrt: lax.rsqrt,
        aten.erf: lax.erf,
        aten.sigmoid: lax.logistic,
        aten.floor: jnp.floor,
        aten.ceil: jnp.ceil,
        aten.trunc: jnp.trunc,
    },
    promote=Promotion.OPMATH,
)
rules({aten.isnan: jnp.isnan, aten.isinf: jnp.isinf, aten.isneginf: jnp.isneginf, aten.isposinf: jnp.isposinf})


@rule(aten.round.default)
def round_half_to_even(x: Array) -> Array:
    return x if is_exact(x.dtype) else lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
