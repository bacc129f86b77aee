"""The gamma function's family."""

import math

import jax.numpy as jnp
from jax import Array, lax

from torch_tpu.lowering.ops.special.approximation import power_series, real_function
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


def _incomplete_gamma_of_large(a: Array, x: Array, upper: bool) -> Array:
    """Temme's expansion about the normal distribution, to two terms."""
    mu = (x - a) / a
    t = mu / (2 + mu)
    near = mu * t - 2 * t**3 * power_series(t * t, lambda k: 1 / (2 * k + 3), 1 / 9)
    excess = jnp.where(jnp.abs(mu) < 0.5, near, mu - jnp.log(x / a))  # mu - log(1 + mu), without the cancellation.
    eta = jnp.sign(mu) * jnp.sqrt(2 * excess)
    first = -1 / 3 + eta * (1 / 12 + eta * (-2 / 135 + eta * (1 / 864 + eta / 2835)))
    second = -1 / 540 + eta * (-1 / 288 + eta / 378)
    far = 1 / mu - 1 / eta + (1 / eta**3 - 1 / mu**3 - 1 / mu**2 - 1 / (12 * mu)) / a
    correction = jnp.where(jnp.abs(eta) < 0.3, first + second / a, far) * jnp.exp(-a * excess) / jnp.sqrt(math.tau * a)
    sign = 1 if upper else -1
    return lax.erfc(sign * eta * jnp.sqrt(a / 2)) / 2 + sign * correction


def _incomplete_gamma(a: Array, x: Array, upper: bool) -> Array:
    a, x = jnp.broadcast_arrays(a, x)
    nothing, everything = (x == 0) | jnp.isinf(a), ((a == 0) & (x >= 0)) | jnp.isinf(x)
    undefined = (a < 0) | (x < 0) | jnp.where(nothing | everything, nothing & everything, jnp.isnan(a + x))
    # XLA forms a log x - x - lgamma(a), which loses digits as a grows, and its loops get longer too.
    large = a > (20 if a.dtype == jnp.float32 else 1e4)
    small = [jnp.where(undefined | nothing | everything | large, 1, value) for value in (a, x)]
    result = jnp.where(large, _incomplete_gamma_of_large(a, x, upper), (lax.igammac if upper else lax.igamma)(*small))
    return jnp.where(undefined, jnp.nan, jnp.where(nothing | everything, everything != upper, result))


@real_function(aten.igamma)
def igamma(a: Array, x: Array) -> Array:
    return _incomplete_gamma(a, x, upper=False)


@real_function(aten.igammac)
def igammac(a: Array, x: Array) -> Array:
    return _incomplete_gamma(a, x, upper=True)
