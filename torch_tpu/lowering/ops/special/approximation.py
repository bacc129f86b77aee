"""Polynomial approximations, whose coefficients are worked out from definitions when they are first needed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torch_tpu.lowering.registry import Op, Promotion, rule

_NODES = 48


def _check_real(*arguments: Any) -> None:
    for x in arguments:
        if isinstance(x, complex) or (isinstance(x, torch.Tensor) and x.is_complex()):
            raise NotImplementedError("This special function is not implemented for complex numbers.")


def real_function(*ops: Op) -> Callable[[Any], Any]:
    """A rule that gets float32 or float64 arrays, whatever the op was given."""
    return rule(*ops, promote=Promotion.OPMATH, check=_check_real)


def power_series(x: Array, term: Callable[[int], float], bound: float) -> Array:
    """The sum of term(k) * x**k for |x| <= bound, as far as the dtype can tell."""
    coefficients = [term(k) for k in range(30)]
    while abs(coefficients[-1]) * bound ** (len(coefficients) - 1) < jnp.finfo(x.dtype).eps / 16:
        coefficients.pop()
    result = jnp.full_like(x, coefficients.pop())
    for coefficient in reversed(coefficients):
        result = result * x + coefficient
    return result


@functools.cache
def _gamma_mean_fit(shape: float, power: float, reach: complex) -> np.ndarray[Any, Any]:
    # In log t the integrand is smooth and dies out at both ends, so the trapezoidal rule is exact to rounding.
    t = np.exp(np.arange(-90, 4.5, 1 / 8))
    weights = t**shape * np.exp(-t)
    angles = (np.arange(_NODES) + 0.5) * np.pi / _NODES
    values = ((1 + np.outer((np.cos(angles) + 1) / 2 * reach, t)) ** power - 1) @ weights / weights.sum()
    coefficients = np.cos(np.outer(np.arange(_NODES), angles)) @ values * (2 / _NODES)
    coefficients[0] = coefficients[0] / 2 + 1
    return coefficients


def _chebyshev_series(x: Array, coefficients: Sequence[float]) -> Array:
    kept = list(coefficients)
    while len(kept) > 1 and abs(kept[-1]) < jnp.finfo(x.dtype).eps / 16:
        kept.pop()
    current = previous = jnp.zeros_like(x)
    for coefficient in reversed(kept[1:]):
        current, previous = coefficient + 2 * x * current - previous, current
    return kept[0] + (x * current - previous)


def gamma_mean(shape: float, power: float, reach: complex, fraction: Array) -> tuple[Array, Array]:
    """The mean of (1 + reach * fraction * t) ** power for t ~ Gamma(shape), as its real and imaginary parts.

    This is the slowly varying factor of erfcx and of the Bessel and Airy functions, far from zero. Their asymptotic
    series are its expansion, but those diverge. `fraction` is between 0 and 1.
    """
    coefficients = _gamma_mean_fit(shape, power, reach)
    x = 2 * fraction - 1
    return _chebyshev_series(x, coefficients.real.tolist()), _chebyshev_series(x, coefficients.imag.tolist())
