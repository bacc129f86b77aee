"""The gamma function's family."""

import math

import jax.numpy as jnp
from jax import Array, lax

from torch_tpu.lowering.ops.special.approximation import real_function
from torch_tpu.lowering.registry import aten

# The Bernoulli numbers B2, B4, and so on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798)
_DIRECT_TERMS = 10

real_function(aten.lgamma)(lax.lgamma)


@real_function(aten.digamma)
def digamma(x: Array) -> Array:
    return jnp.where(x == 0, -1 / x, lax.digamma(x))


@real_function(aten.special_zeta)
def zeta(s: Array, q: Array) -> Array:
    """Sums the first terms, and the rest by the Euler-Maclaurin formula."""
    s, q = jnp.broadcast_arrays(s, q)
    pole = (q <= 0) & (q == jnp.floor(q))
    undefined = (s < 1) | ((q <= 0) & ~pole & (s != jnp.floor(s)))
    start = jnp.where(pole | undefined, 1, q)
    counts = _DIRECT_TERMS + jnp.where(start < 0, jnp.ceil(-start), 0)
    most = counts.max(initial=0)

    def add(state: tuple[Array, Array]) -> tuple[Array, Array]:
        k, total = state
        # From the last term to the first, which is from the smallest for a positive q.
        return k - 1, total + jnp.where(k <= counts, (start + (k - 1)) ** -s, 0)

    edge = start + counts
    factor, rising = edge / (s - 1) + 0.5, s / edge
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        factor += rising * (bernoulli / math.factorial(2 * k))
        rising *= (s + 2 * k - 1) / edge * (s + 2 * k) / edge
    first = edge**-s
    tail = jnp.where(first == 0, edge ** (1 - s) / (s - 1), first * factor)
    total = lax.while_loop(lambda state: state[0] > 0, add, (most, tail))[1]
    return jnp.where(undefined, jnp.nan, jnp.where((s == 1) | pole, jnp.inf, total))


@real_function(aten.polygamma)
def polygamma(n: int, x: Array) -> Array:
    if n == 0:
        return digamma(x)
    if n == 1:
        reflected = x < 0.5
        series = zeta(jnp.full_like(x, 2), jnp.where(reflected, 1 - x, x))
        return jnp.where(reflected, jnp.square(math.pi / jnp.sin(math.pi * x)) - series, series)
    factorial = float(math.factorial(n)) if math.lgamma(n + 1) < math.log(jnp.finfo(x.dtype).max) else math.inf
    return (-1) ** (n + 1) * factorial * zeta(jnp.full_like(x, n + 1), x)


def _incomplete_gamma(a: Array, x: Array, upper: bool) -> Array:
    # XLA forms a log x - x - lgamma(a), which in float32 has no digits left by the time a is a million.
    a, x = (value.astype(jnp.float64) for value in jnp.broadcast_arrays(a, x))
    nothing, everything = (x == 0) | jnp.isinf(a), ((a == 0) & (x >= 0)) | jnp.isinf(x)
    undefined = (a < 0) | (x < 0) | jnp.where(nothing | everything, nothing & everything, jnp.isnan(a + x))
    a, x = (jnp.where(undefined | nothing | everything, 1, value) for value in (a, x))
    result = lax.igammac(a, x) if upper else lax.igamma(a, x)
    return jnp.where(undefined, jnp.nan, jnp.where(nothing | everything, everything != upper, result))


@real_function(aten.igamma)
def igamma(a: Array, x: Array) -> Array:
    return _incomplete_gamma(a, x, upper=False)


@real_function(aten.igammac)
def igammac(a: Array, x: Array) -> Array:
    return _incomplete_gamma(a, x, upper=True)
