"""The matrix exponential, by scaling and squaring a Taylor polynomial. It needs nothing but products."""

import math

import jax.numpy as jnp
from jax import Array, lax

from torch_tpu.lowering.dtypes import widen
from torch_tpu.lowering.ops.linalg.matrices import identity_like
from torch_tpu.lowering.registry import aten, rule

# Each squaring doubles the error, so the norm is brought no lower than the polynomial needs.
_NORM = 2
_BLOCK = 5


def _taylor(a: Array) -> Array:
    """Horner's scheme in the fifth power, whose coefficients are polynomials in the lower ones."""
    terms = 15 if jnp.finfo(a.dtype).bits == 32 else 25
    powers = [identity_like(a), a]
    while len(powers) <= _BLOCK:
        powers.append(powers[-1] @ a)

    def block(start: int) -> Array:
        return sum((powers[i] * (1 / math.factorial(start + i)) for i in reversed(range(_BLOCK))), jnp.zeros_like(a))

    result = block(terms - _BLOCK) + powers[_BLOCK] * (1 / math.factorial(terms))
    for start in reversed(range(0, terms - _BLOCK, _BLOCK)):
        result = block(start) + result @ powers[_BLOCK]
    return result


@rule(aten.linalg_matrix_exp)
def matrix_exp(a: Array) -> Array:
    a = widen(a)
    if a.shape[-1] == 1:
        return jnp.exp(a)
    norm = jnp.abs(a).sum(-2, keepdims=True).max(-1, keepdims=True)
    finite = jnp.isfinite(norm)
    halvings = jnp.ceil(jnp.log2(jnp.where(finite, jnp.maximum(norm / _NORM, 1), 1))).astype(jnp.int32)
    most = halvings.max()
    # exp2 is not exact at the integers.
    scale = lax.fori_loop(jnp.int32(0), most, lambda k, x: jnp.where(k < halvings, x / 2, x), jnp.ones_like(norm))
    result = lax.fori_loop(jnp.int32(0), most, lambda k, x: jnp.where(k < halvings, x @ x, x), _taylor(a * scale))
    return jnp.where(finite, result, jnp.nan)
