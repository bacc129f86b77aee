"""Pointwise elementary functions, and those that look at a float's parts."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_tpu.lowering.dtypes import convert, is_complex, is_exact, widen
from torch_tpu.lowering.registry import Promotion, Scalar, aten, kernel, rule, rules


def _logarithm(base: int) -> Callable[[Array], Array]:
    def logarithm(x: Array) -> Array:
        y = lax.log(x) / math.log(base)
        # Exact at the base's powers, as code that takes the floor or the ceiling expects.
        return y if is_complex(x.dtype) else jnp.where(jnp.power(base, jnp.round(y)) == x, jnp.round(y), y)

    return logarithm


def _hyperbolic(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    def hyperbolic(x: Array) -> Array:
        y = function(x)
        if is_complex(x.dtype):
            return y
        # XLA's exp(x - log 2) loses digits in the subtraction.
        root = lax.exp(jnp.abs(x) / 2)
        return jnp.where(jnp.abs(x) > 20, jnp.where(y < 0, -0.5, 0.5) * root * root, y)

    return hyperbolic


def _arctangent(x: Array) -> Array:
    # XLA:CPU's own atan gives other bits in a vectorised loop than outside one, so they would depend on what is fused.
    return lax.atan(x) if is_complex(x.dtype) else jnp.arctan2(x, 1)


def _log1p(x: Array) -> Array:
    # XLA uses its series down to -0.41, but below -0.29 that has too few digits for a float64.
    return jnp.where(x < -0.25, lax.log(1 + x), lax.log1p(x)) if x.dtype == jnp.float64 else lax.log1p(x)


def logaddexp(a: Array, b: Array) -> Array:
    if not is_complex(a.dtype):
        return jnp.logaddexp(a, b)
    low, high = jnp.where(a.real < b.real, a, b), jnp.where(a.real < b.real, b, a)
    return jnp.where(jnp.isneginf(low.real), high, high + lax.log1p(lax.exp(low - high)))


rules(
    {
        aten.sin: lax.sin,
        aten.cos: lax.cos,
        aten.tan: lax.tan,
        aten.asin: lax.asin,
        aten.acos: lax.acos,
        aten.atan: _arctangent,
        aten.atan2: jnp.arctan2,
        aten.sinh: _hyperbolic(lax.sinh),
        aten.cosh: _hyperbolic(lax.cosh),
        aten.tanh: lax.tanh,
        aten.asinh: lax.asinh,
        aten.acosh: lax.acosh,
        aten.atanh: lax.atanh,
        aten.sinc: jnp.sinc,
        aten.exp: lax.exp,
        aten.exp2: lambda x: jnp.power(2, x),  # lax.exp2 is not exact at whole numbers.
        aten.expm1: lax.expm1,
        aten.log: lax.log,
        aten.log2: _logarithm(2),
        aten.log10: _logarithm(10),
        aten.log1p: _log1p,
        aten.logaddexp: logaddexp,
        aten.logaddexp2: jnp.logaddexp2,
        aten.sqrt: lax.sqrt,
        aten.rsqrt: lax.rsqrt,
        aten.hypot: jnp.hypot,
        aten.erf: lax.erf,
        aten.sigmoid: lax.logistic,
        aten.floor: jnp.floor,
        aten.ceil: jnp.ceil,
        aten.trunc: jnp.trunc,
        aten.frac: lambda x: x - jnp.trunc(x),
    },
    promote=Promotion.OPMATH,
)
rules({aten.isnan: jnp.isnan, aten.isinf: jnp.isinf, aten.isneginf: jnp.isneginf, aten.isposinf: jnp.isposinf})


@rule(aten.sign, aten.sgn)
def sign(x: Array) -> Array:
    if is_complex(x.dtype):
        size = jnp.where(x == 0, 1, jnp.abs(x))
        return lax.complex(x.real / size, x.imag / size)
    return (x > 0).astype(jnp.int8) - (x < 0)  # PyTorch's sign of NaN is 0.


@rule(aten.round.default)
def round_half_to_even(x: Array) -> Array:
    return x if is_exact(x.dtype) else lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def _check_decimals(x: torch.Tensor, *, decimals: int) -> None:
    if decimals and not x.is_floating_point():
        raise NotImplementedError(f"round takes decimals only for floating-point tensors, but got {x.dtype}")


@rule(aten.round.decimals, check=_check_decimals)
def round_to_decimals(x: Array, *, decimals: int) -> Array:
    if decimals == 0:
        return round_half_to_even(x)
    x = widen(x)
    scale = jnp.asarray(10.0 ** min(abs(decimals), 308), x.dtype)
    return round_half_to_even(x * scale) / scale if decimals > 0 else round_half_to_even(x / scale) * scale


@rule(aten.xlogy, promote=Promotion.OPMATH)
def xlogy(x: Array, y: Array) -> Array:
    return jnp.where((x == 0) & ~jnp.isnan(y), 0, x * lax.log(y))


@rule(aten.logit, promote=Promotion.OPMATH)
def logit(x: Array, eps: Scalar | None) -> Array:
    if eps is not None:
        low = convert(eps, x.dtype)
        x = jnp.where(low < 0, x, jnp.where(x < low, low, jnp.where(x > 1 - low, 1 - low, x)))
    return lax.log(x / (1 - x))


@rule(aten.nan_to_num)
def nan_to_num(x: Array, nan: Scalar | None, posinf: Scalar | None, neginf: Scalar | None) -> Array:
    if is_exact(x.dtype):
        return x
    if is_complex(x.dtype):
        return lax.complex(nan_to_num(x.real, nan, posinf, neginf), nan_to_num(x.imag, nan, posinf, neginf))
    limits = jnp.finfo(x.dtype)
    given: list[tuple[Any, Any]] = [(nan, 0), (posinf, limits.max), (neginf, limits.min)]
    nan, posinf, neginf = (convert(default if value is None else value, x.dtype) for value, default in given)
    return jnp.where(jnp.isnan(x), nan, jnp.where(jnp.isposinf(x), posinf, jnp.where(jnp.isneginf(x), neginf, x)))


def _check_frexp(x: torch.Tensor) -> None:
    if not x.is_floating_point():
        raise RuntimeError(f"torch.frexp() only supports floating-point dtypes, but got {x.dtype}")


@rule(aten.frexp.Tensor, check=_check_frexp)
def frexp(x: Array) -> tuple[Array, Array]:
    """In integers, since float arithmetic would take a subnormal number for 0."""
    x = widen(x) if x.dtype.itemsize == 1 else x
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(x, f"uint{info.bits}")
    magnitude = bits << 1 >> 1
    shift = jnp.maximum(lax.clz(magnitude), info.nexp) - info.nexp  # Takes a subnormal's first 1 into the exponent.
    normal, half = magnitude << shift, -info.minexp  # `half` is the exponent field of 0.5.
    exponent = (normal >> info.nmant).astype(jnp.int32) - shift.astype(jnp.int32) - half
    mantissa = (bits ^ magnitude) | (half << info.nmant) | (normal & ((1 << info.nmant) - 1))
    is_kept = (magnitude == 0) | ~jnp.isfinite(x)
    return lax.bitcast_convert_type(jnp.where(is_kept, bits, mantissa), x.dtype), jnp.where(is_kept, 0, exponent)


def _scales_by_whole_powers(x: torch.Tensor, exponent: torch.Tensor) -> bool:
    return x.is_floating_point() and not (exponent.is_floating_point() or exponent.is_complex())


@rule(aten.ldexp.Tensor, when=_scales_by_whole_powers)
def ldexp(x: Array, exponent: Array) -> Array:
    """In three steps, since the whole power can be out of range where the product is not."""
    x = widen(x)
    most = -3 * jnp.finfo(x.dtype).minexp
    exponent = jnp.clip(exponent.astype(jnp.int64), -most, most).astype(jnp.int32)
    for step in range(3):
        # The barrier keeps XLA from multiplying the powers first.
        x = lax.optimization_barrier(x * jnp.power(2, ((exponent + step) // 3).astype(x.dtype)))
    return x


@kernel(aten.ldexp.out)
def ldexp_out(x: torch.Tensor, exponent: torch.Tensor, *, out: torch.Tensor) -> torch.Tensor:
    """PyTorch's composite kernel, which `ldexp_` also calls, would go round the rule. `mul` checks and fills `out`."""
    return torch.mul(torch.ldexp(x, exponent), 1, out=out)
