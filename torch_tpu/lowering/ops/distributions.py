"""The less common distributions, and the gradients of their draws."""

from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_tpu.lowering.dtypes import convert, opmath, widen
from torch_tpu.lowering.ops.random import checked_by, standard_normal, unit_uniform
from torch_tpu.lowering.ops.templates import like_input
from torch_tpu.lowering.registry import Scalar, Template, aten, rule

_FRACTION_TERMS = 400  # The beta function's continued fraction needs about the square root of its larger parameter.


def open_uniform(rng: Array, x: Template) -> Array:
    """Draws from (0, 1): a 0 moves half a step up."""
    values = unit_uniform(rng, x.shape, x.dtype)
    return jnp.maximum(values, jnp.finfo(values.dtype).eps / 4)


@rule(aten.exponential, meta=like_input, check=checked_by(torch.Tensor.exponential_))
def exponential(x: Template, rate: Scalar, *, rng: Array) -> Array:
    return -jnp.log(open_uniform(rng, x)) / rate


@rule(aten.geometric, meta=like_input, check=checked_by(torch.Tensor.geometric_))
def geometric(x: Template, p: Scalar, *, rng: Array) -> Array:
    return jnp.ceil(jnp.log(open_uniform(rng, x)) / jnp.log1p(-p))


@rule(aten.cauchy, meta=like_input, check=checked_by(torch.Tensor.cauchy_))
def cauchy(x: Template, median: Scalar, sigma: Scalar, *, rng: Array) -> Array:
    return median + sigma * jnp.tan(jnp.pi * (open_uniform(rng, x) - 0.5))


@rule(aten.log_normal, meta=like_input, check=checked_by(torch.Tensor.log_normal_))
def log_normal(x: Template, mean: Scalar, std: Scalar, *, rng: Array) -> Array:
    return jnp.exp(standard_normal(rng, x.shape, x.dtype) * std + mean)


def parameters_meta(*arguments: Any) -> torch.Tensor:
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    if not all(x.is_floating_point() and x.dtype is tensors[0].dtype for x in tensors):
        raise RuntimeError(f"Expected parameters of one floating-point dtype, but got {[x.dtype for x in tensors]}")
    return torch.empty(torch.broadcast_shapes(*(x.shape for x in tensors)), dtype=tensors[0].dtype, device="meta")


def _log_gamma_draw(rng: Array, concentration: Array) -> Array:
    """Marsaglia and Tsang's method. Logarithms keep the draws of a small concentration apart."""
    alpha = widen(concentration)
    d = jnp.where(alpha < 1, alpha + 1, alpha) - 1 / 3

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, cube, is_done = state
        key, for_normal, for_uniform = jax.random.split(key, 3)
        z = standard_normal(for_normal, d.shape, d.dtype)
        step = z * lax.rsqrt(9 * d)
        excess = step * (3 + step * (3 + step))  # (1 + step) ** 3 - 1, without cancellation.
        bound = z * z / 2 + d * (3 * jnp.log1p(step) - excess)
        is_good = (step > -1) & (jnp.log(unit_uniform(for_uniform, d.shape, d.dtype)) < bound)
        return key, jnp.where(is_done, cube, 1 + excess), is_done | is_good

    for_boost, for_loop = jax.random.split(rng)
    start = for_loop, jnp.ones_like(d), ~((d > 0) & jnp.isfinite(d))
    cube = lax.while_loop(lambda state: ~state[2].all(), attempt, start)[1]
    boost = jnp.log(open_uniform(for_boost, Template(d.shape, d.dtype))) / alpha
    return jnp.log(d * cube) + jnp.where(alpha < 1, boost, 0)


@rule(aten._standard_gamma, meta=parameters_meta)
def standard_gamma(concentration: Array, _: None, *, rng: Array) -> Array:
    return jnp.maximum(jnp.exp(_log_gamma_draw(rng, concentration)), float(jnp.finfo(concentration.dtype).tiny))


@rule(aten._standard_gamma_grad, meta=parameters_meta)
def standard_gamma_grad(concentration: Array, draw: Array) -> Array:
    return lax.random_gamma_grad(*jnp.broadcast_arrays(widen(concentration), widen(draw)))


@rule(aten._sample_dirichlet, meta=parameters_meta)
def dirichlet(concentration: Array, _: None, *, rng: Array) -> Array:
    limits = jnp.finfo(concentration.dtype)
    shares = jax.nn.softmax(jnp.atleast_1d(_log_gamma_draw(rng, concentration))).reshape(concentration.shape)
    return jnp.clip(shares, float(limits.tiny), 1 - float(limits.epsneg))


def _beta_fraction(a: Array, b: Array, x: Array) -> Array:
    """The F for which the beta distribution's CDF is F x^a (1 - x)^b / (a B(a, b)), summed from its tail."""

    def fold(i: Array, tail: Array) -> Array:
        m = convert(_FRACTION_TERMS - i, x.dtype)
        even = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        return 1 + odd / (1 + even / tail)

    return 1 / lax.fori_loop(0, _FRACTION_TERMS + 1, fold, jnp.ones_like(x))


@rule(aten._dirichlet_grad, meta=parameters_meta)
def dirichlet_grad(x: Array, alpha: Array, total: Array) -> Array:
    """How a draw of Beta(alpha, total - alpha) moves with alpha, over 1 - x: -(dCDF / dalpha) / PDF / (1 - x)."""
    x, alpha, total = (part.astype(opmath(x.dtype)) for part in jnp.broadcast_arrays(x, alpha, total))
    beta = total - alpha
    is_low = x < (alpha + 1) / (total + 2)  # The fraction converges on this side. The other is its mirror image.

    def fraction(a: Array) -> Array:
        return _beta_fraction(jnp.where(is_low, a, beta), jnp.where(is_low, beta, a), jnp.where(is_low, x, 1 - x))

    value, slope = jax.jvp(fraction, (alpha,), (jnp.ones_like(alpha),))
    growth = jnp.log(x) + lax.digamma(total) - lax.digamma(jnp.where(is_low, alpha + 1, alpha))
    return x * (value * growth + slope) / jnp.where(is_low, -alpha, beta)
