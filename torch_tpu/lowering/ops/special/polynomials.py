"""Orthogonal polynomials. The degree is a tensor too: it is truncated, and a negative one gives 0."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from torch_tpu.lowering.ops.special.approximation import real_function
from torch_tpu.lowering.registry import aten

_LONGEST_CHEBYSHEV_RECURRENCE = 8


def _degree(n: Array) -> Array:
    """What no int64 can hold is negative to the CPU."""
    return jnp.where(jnp.abs(n) < 2.0**63, jnp.trunc(n), -1)


def _recur(n: Array, linear: Array, step: Callable[[Array, Array, Array], Array]) -> Array:
    """Starts from 1 and `linear`. `step(k, p, q)` is the polynomial of degree k + 1, from those of k - 1 and k."""
    n, linear = jnp.broadcast_arrays(n, linear)

    def running(state: tuple[Array, Array, Array]) -> Array:
        return (state[0].astype(n.dtype) < n) & ~jnp.isnan(state[2])

    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        k, p, q = state
        return k + 1, q, jnp.where(running(state), step(k.astype(n.dtype), p, q), q)

    last = lax.while_loop(lambda state: running(state).any(), advance, (jnp.int64(1), jnp.ones_like(linear), linear))
    return jnp.where(n < 0, 0, jnp.where(n == 0, 1, last[2]))


def _alternate(n: Array) -> Array:
    return 1 - 2 * (n % 2)


class Chebyshev(NamedTuple):
    """One of the four kinds, which share a recurrence."""

    linear: Callable[[Array], Array]
    of_angle: Callable[[Array, Array], Array]  # Of the degree and arccos x.
    at_one: Callable[[Array], Array | int]
    size_at_minus_one: Callable[[Array], Array | int]

    def plain(self, x: Array, n: Array) -> Array:
        n = _degree(n)
        closed = (n > _LONGEST_CHEBYSHEV_RECURRENCE) & (jnp.abs(x) < 1)
        at_end = (n >= 0) & (jnp.abs(x) == 1)
        result = _recur(jnp.where(closed | at_end, 0, n), self.linear(x), lambda k, p, q: 2 * x * q - p)
        end = jnp.where(x > 0, self.at_one(n), _alternate(n) * self.size_at_minus_one(n))
        return jnp.where(at_end, end, jnp.where(closed, self.of_angle(n, jnp.arccos(x)), result))

    def shifted(self, x: Array, n: Array) -> Array:
        return self.plain(2 * x - 1, n)


_KINDS = {
    "t": Chebyshev(lambda x: x, lambda n, t: jnp.cos(n * t), lambda n: 1, lambda n: 1),
    "u": Chebyshev(lambda x: 2 * x, lambda n, t: jnp.sin((n + 1) * t) / jnp.sin(t), lambda n: n + 1, lambda n: n + 1),
    "v": Chebyshev(
        lambda x: 2 * x - 1, lambda n, t: jnp.cos((n + 0.5) * t) / jnp.cos(t / 2), lambda n: 1, lambda n: 2 * n + 1
    ),
    "w": Chebyshev(
        lambda x: 2 * x + 1, lambda n, t: jnp.sin((n + 0.5) * t) / jnp.sin(t / 2), lambda n: 2 * n + 1, lambda n: 1
    ),
}
for _letter, _kind in _KINDS.items():
    real_function(getattr(aten, f"special_chebyshev_polynomial_{_letter}"))(_kind.plain)
    real_function(getattr(aten, f"special_shifted_chebyshev_polynomial_{_letter}"))(_kind.shifted)


def _hermite(x: Array, n: Array, factor: int) -> Array:
    n = _degree(n)
    too_high = n > (128 if x.dtype == jnp.float32 else 512)  # PyTorch gives up here.
    result = _recur(jnp.where(too_high, 0, n), factor * x, lambda k, p, q: factor * x * q - factor * k * p)
    return jnp.where(too_high, jnp.nan, result)


@real_function(aten.special_hermite_polynomial_h)
def physicists_hermite(x: Array, n: Array) -> Array:
    return _hermite(x, n, 2)


@real_function(aten.special_hermite_polynomial_he)
def probabilists_hermite(x: Array, n: Array) -> Array:
    return _hermite(x, n, 1)


@real_function(aten.special_laguerre_polynomial_l)
def laguerre(x: Array, n: Array) -> Array:
    n = _degree(n)
    n = jnp.where(x == 0, jnp.minimum(n, 0), n)
    return _recur(n, 1 - x, lambda k, p, q: ((2 * k + (1 - x)) * q - k * p) / (k + 1))


@real_function(aten.special_legendre_polynomial_p)
def legendre(x: Array, n: Array) -> Array:
    n = _degree(n)
    n = jnp.where((jnp.abs(x) == 1) & (n > 0), n % 2, n)
    return _recur(n, x, lambda k, p, q: ((2 * k + 1) * x * q - k * p) / (k + 1))
