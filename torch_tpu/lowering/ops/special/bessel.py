"""Bessel and Airy functions: a power series up to 2, and Hankel's integral beyond."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_tpu.lowering.ops.special.approximation import gamma_mean, power_series, real_function
from torch_tpu.lowering.registry import aten

_FAR = 2


def _decay_factor(order: float, x: Array) -> Array:
    """K(x) divided by its leading term, sqrt(pi / 2x) exp(-x)."""
    return gamma_mean(order + 0.5, order - 0.5, 1 / (2 * _FAR), _FAR / x)[0]


def _wave(order: float, x: Array, lag: float) -> tuple[Array, Array]:
    """cos(x - lag) and sin(x - lag), with the corrections that make them J and Y but for sqrt(2 / pi x)."""
    p, q = gamma_mean(order + 0.5, order - 0.5, 1j / (2 * _FAR), _FAR / x)
    # Subtracting the lag from a large x would round it away.
    p, q = p * math.cos(lag) + q * math.sin(lag), q * math.cos(lag) - p * math.sin(lag)
    return p * jnp.cos(x) - q * jnp.sin(x), p * jnp.sin(x) + q * jnp.cos(x)


def _far(order: int, x: Array) -> list[Array]:
    return [part * jnp.sqrt(2 / math.pi / x) for part in _wave(order, x, (2 * order + 1) * math.pi / 4)]


def _term(order: int, k: int) -> float:
    return 1 / (math.factorial(k) * math.factorial(k + order))


def _regular(order: int, sign: int, x: Array) -> Array:
    """J for a sign of -1, and I for 1."""
    return (x / 2) ** order * power_series(sign * x * x / 4, functools.partial(_term, order), 1)


def _singular(order: int, sign: int, x: Array) -> Array:
    """Y times pi / 2 for a sign of -1, and K times (-1) ** (order + 1) for 1."""

    def digamma(k: int) -> float:
        return sum(1 / i for i in range(1, k + 1)) - np.euler_gamma

    series = power_series(sign * x * x / 4, lambda k: (digamma(k) + digamma(k + order)) / 2 * _term(order, k), 1)
    result = jnp.log(x / 2) * _regular(order, sign, x) - (x / 2) ** order * series
    return result + sign / x if order else result


def bessel_j(order: int, x: Array) -> Array:
    far = _far(order, jnp.abs(x))[0]
    return jnp.where(jnp.abs(x) <= _FAR, _regular(order, -1, x), far * jnp.sign(x) if order else far)


def bessel_y(order: int, x: Array) -> Array:
    near = jnp.where(x == 0, -jnp.inf, _singular(order, -1, x) * (2 / math.pi))
    return jnp.where(x <= _FAR, near, _far(order, x)[1])


def bessel_k(order: int, scaled: bool, x: Array) -> Array:
    near = jnp.where(x == 0, jnp.inf, _singular(order, 1, x) * (-1) ** (order + 1))
    far = _decay_factor(order, x) * jnp.sqrt(math.pi / 2 / x)
    return jnp.where(x <= _FAR, near * jnp.exp(x), far) if scaled else jnp.where(x <= _FAR, near, far * jnp.exp(-x))


def _airy_term(start: int, k: int) -> float:
    """Of the solution of y'' = xy that starts with x ** start, as a series in the cube of x."""
    return 1 / math.prod((3 * i + start + 2) * (3 * i + start + 3) for i in range(k))


def airy_ai(x: Array) -> Array:
    size = jnp.abs(x)
    zeta = 2 * size * jnp.sqrt(size) / 3
    even, odd = (power_series(x**3, functools.partial(_airy_term, start), (1.5 * _FAR) ** 2) for start in (0, 1))
    near = even * (3 ** (-2 / 3) / math.gamma(2 / 3)) - x * odd * (3 ** (-1 / 3) / math.gamma(1 / 3))
    far = jnp.where(x > 0, _decay_factor(1 / 3, zeta) * jnp.exp(-zeta) / 2, _wave(1 / 3, zeta, math.pi / 4)[0])
    far = jnp.where(jnp.isinf(x), jnp.nan, far / jnp.sqrt(math.pi * jnp.sqrt(size)))
    return jnp.where(zeta <= _FAR, near, far)


def spherical_bessel_j0(x: Array) -> Array:
    return jnp.where(x == 0, 1, jnp.where(jnp.isinf(x), 0, jnp.sin(x) / x))


for _ops, _function in {
    (aten.special_bessel_j0,): lambda x: bessel_j(0, x),
    (aten.special_bessel_j1,): lambda x: bessel_j(1, x),
    (aten.special_bessel_y0,): lambda x: bessel_y(0, x),
    (aten.special_bessel_y1,): lambda x: bessel_y(1, x),
    (aten.special_i0e,): lax.bessel_i0e,
    (aten.special_i1e,): lax.bessel_i1e,
    (aten.i0, aten.special_modified_bessel_i0): lambda x: lax.bessel_i0e(x) * jnp.exp(jnp.abs(x)),
    (aten.special_i1, aten.special_modified_bessel_i1): lambda x: lax.bessel_i1e(x) * jnp.exp(jnp.abs(x)),
    (aten.special_modified_bessel_k0,): lambda x: bessel_k(0, False, x),
    (aten.special_modified_bessel_k1,): lambda x: bessel_k(1, False, x),
    (aten.special_scaled_modified_bessel_k0,): lambda x: bessel_k(0, True, x),
    (aten.special_scaled_modified_bessel_k1,): lambda x: bessel_k(1, True, x),
    (aten.special_spherical_bessel_j0,): spherical_bessel_j0,
    (aten.special_airy_ai,): airy_ai,
}.items():
    real_function(*_ops)(_function)
