"""Poisson and binomial draws.

JAX's samplers serve where float32 is enough. The float64 ones here use Hörmann's transformed rejection (1993): JAX's
own compute in float32, or set a float64's bits, which a TPU cannot.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from torch_tpu.lowering.context import fail_if
from torch_tpu.lowering.dtypes import widen
from torch_tpu.lowering.ops.distributions import open_uniform, parameters_meta
from torch_tpu.lowering.ops.random import standard_normal
from torch_tpu.lowering.registry import Template, aten, rule

_LEAST_MEAN_FOR_REJECTION = 10
_MOST_FLOAT32_TRIALS = 1 << 17  # The test for rejection has an error of about the trials times the dtype's epsilon.


def _count_arrivals(rng: Array, wait: Callable[[Array], Array], limit: Array) -> Array:
    """How many waits in a row fit within the limit. `wait` makes one from an exponential draw."""

    def arrive(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, count, left = state
        key, for_wait = jax.random.split(key)
        left -= wait(-jnp.log(open_uniform(for_wait, Template(left.shape, left.dtype))))
        return key, count + (left >= 0), left

    return lax.while_loop(lambda state: (state[2] > 0).any(), arrive, (rng, jnp.zeros_like(limit), limit))[1]


def _transformed_rejection(
    rng: Array, wanted: Array, a: Array, b: Array, centre: Array, log_height: Callable[[Array], Array]
) -> Array:
    """`log_height` is a count's log-probability, scaled to fit under the hat that `a`, `b` and `centre` describe."""

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, drawn, is_missing = state
        key, for_point = jax.random.split(key)
        u, v = open_uniform(for_point, Template((2, *a.shape), a.dtype))
        margin = 0.5 - jnp.abs(u - 0.5)
        count = jnp.floor((2 * a / margin + b) * (u - 0.5) + centre)
        is_refused = (count < 0) | (jnp.log(v / (a / margin**2 + b)) > log_height(count))
        return key, jnp.where(is_missing, count, drawn), is_missing & is_refused

    return lax.while_loop(lambda state: state[2].any(), attempt, (rng, jnp.zeros_like(a), wanted))[1]


def _log_factorial_ratio(m: Array, k: Array) -> Array:
    """log(m! / k!). For large numbers Stirling's series gives it without subtracting two huge logarithms."""
    x, y = m + 1, k + 1
    series = (x - 0.5) * jnp.log1p((m - k) / y) + (m - k) * (jnp.log(y) - 1) + (1 / x - 1 / y) / 12
    return jnp.where(jnp.minimum(m, k) > 1e4, series, lax.lgamma(x) - lax.lgamma(y))


def _poisson_float64(rng: Array, rate: Array) -> Array:
    for_small, for_large = jax.random.split(rng)
    is_small = rate < _LEAST_MEAN_FOR_REJECTION
    b = 0.931 + 2.53 * jnp.sqrt(rate)

    def log_height(k: Array) -> Array:
        return k * jnp.log(rate) - rate - lax.lgamma(k + 1) - jnp.log(1.1239 + 1.1328 / (b - 3.4))

    small = _count_arrivals(for_small, lambda time: time, jnp.where(is_small, rate, 0))
    large = _transformed_rejection(for_large, ~is_small, 0.02483 * b - 0.059, b, rate + 0.43, log_height)
    return jnp.where(is_small, small, large)


@rule(aten.poisson, meta=parameters_meta)
def poisson(rate: Array, _: None, *, rng: Array) -> Array:
    fail_if(~(rate >= 0), RuntimeError, "invalid Poisson rate, expected rate to be non-negative")
    rate = widen(rate)
    by_rejection, by_expansion = jax.random.split(rng)
    # The test for rejection cancels at large rates, where the Cornish-Fisher expansion is the closer.
    is_large = rate > (1e8 if rate.dtype == jnp.float64 else 1000)
    z = standard_normal(by_expansion, rate.shape, rate.dtype)
    expansion = jnp.round(rate + jnp.sqrt(rate) * z + (z * z - 1) / 6)
    rate = jnp.where(is_large, 0, rate)
    if rate.dtype == jnp.float64:
        return jnp.where(is_large, expansion, _poisson_float64(by_rejection, rate))
    return jnp.where(is_large, expansion, jax.random.poisson(by_rejection, rate, dtype=jnp.int32))


def _binomial_float64(rng: Array, n: Array, p: Array) -> Array:
    for_small, for_large = jax.random.split(rng)
    q = jnp.minimum(p, 1 - p)  # The rarer outcome is the one that is counted.
    is_small = n * q < _LEAST_MEAN_FOR_REJECTION
    deviation, mode = jnp.sqrt(n * q * (1 - q)), jnp.floor((n + 1) * q)
    b = 1.15 + 2.53 * deviation

    def log_height(k: Array) -> Array:
        ways = _log_factorial_ratio(mode, k) + _log_factorial_ratio(n - mode, n - k)
        height = ways + (k - mode) * jnp.log(q / (1 - q)) - jnp.log((2.83 + 5.1 / b) * deviation)
        return jnp.where(k > n, -jnp.inf, height)

    small = _count_arrivals(for_small, lambda time: jnp.ceil(time / jnp.abs(jnp.log1p(-q))), jnp.where(is_small, n, 0))
    large = _transformed_rejection(for_large, ~is_small, 0.0248 * b + 0.01 * q - 0.0873, b, n * q + 0.5, log_height)
    rare = jnp.where(is_small, small, large)
    return jnp.where(p > 0.5, n - rare, rare)


@rule(aten.binomial, meta=parameters_meta)
def binomial(count: Array, p: Array, _: None, *, rng: Array) -> Array:
    count, p = jnp.broadcast_arrays(jnp.maximum(widen(count), 0), jnp.clip(widen(p), 0, 1))
    if count.dtype == jnp.float64:
        return _binomial_float64(rng, count, p)
    is_large = (count > _MOST_FLOAT32_TRIALS) & (count * jnp.minimum(p, 1 - p) > _LEAST_MEAN_FOR_REJECTION)
    drawn = jax.random.binomial(rng, count, p, count.shape, jnp.float32)

    def redraw() -> Array:
        wide = _binomial_float64(jax.random.fold_in(rng, 2**31), count.astype(jnp.float64), p.astype(jnp.float64))
        return jnp.where(is_large, wide.astype(jnp.float32), drawn)

    return lax.cond(is_large.any(), redraw, lambda: drawn)
