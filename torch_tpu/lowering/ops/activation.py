"""Activations that have no decomposition, or whose decomposition would be slow or take a number as a constant."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

from torch_tpu.lowering.dtypes import convert, opmath, widen
from torch_tpu.lowering.ops.arguments import require, require_floating
from torch_tpu.lowering.registry import Promotion, Scalar, aten, decomposition, rule


@rule(aten.relu)
def relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


def _check_floating(x: torch.Tensor, *_: Any) -> None:
    require_floating("The activation", x)


def _check_gelu(x: torch.Tensor, *, approximate: str) -> None:
    require(approximate in ("none", "tanh"), f"approximate argument must be either none or tanh, not {approximate!r}.")
    _check_floating(x)


_SLOPE = math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _SLOPE


def _gelu_tanh(x: Array) -> Array:
    return jnp.tanh(x * (_SLOPE + _CUBIC * (x * x)))


@rule(aten.gelu, promote=Promotion.OPMATH, check=_check_gelu)
def gelu(x: Array, *, approximate: str) -> Array:
    return 0.5 * x * (1 + (_gelu_tanh(x) if approximate == "tanh" else jax.lax.erf(x * 0.5**0.5)))


def _check_gelu_backward(grad: torch.Tensor, x: torch.Tensor, *, approximate: str) -> None:
    _check_gelu(x, approximate=approximate)


@rule(aten.gelu_backward, promote=Promotion.OPMATH, check=_check_gelu_backward)
def gelu_backward(grad: Array, x: Array, *, approximate: str) -> Array:
    if approximate == "tanh":
        tanh = _gelu_tanh(x)
        return grad * (0.5 * (1 + tanh + x * (1 - tanh * tanh) * (_SLOPE + 3 * _CUBIC * (x * x))))
    return grad * (0.5 * (1 + jax.lax.erf(x * 0.5**0.5) + x * _SLOPE * jnp.exp(-0.5 * (x * x))))


@rule(aten._softmax, check=_check_floating)
def softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    rows = jnp.atleast_1d(widen(x))
    weights = jnp.exp(rows - rows.max(dim, keepdims=True, initial=-jnp.inf))
    return (weights * (1 / weights.sum(dim, keepdims=True))).reshape(x.shape)  # One division a row, as on the CPU.


@rule(aten._log_softmax, check=_check_floating)
def log_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    return jax.nn.log_softmax(jnp.atleast_1d(widen(x)), dim).reshape(x.shape)


@rule(aten.silu, promote=Promotion.OPMATH, check=lambda x: None if x.is_complex() else _check_floating(x))
def silu(x: Array) -> Array:
    return x / (1 + jnp.exp(-x))  # The sigmoid underflows before its product with x does.


@rule(aten.leaky_relu, promote=Promotion.OPMATH, check=_check_floating)
def leaky_relu(x: Array, slope: Scalar) -> Array:
    return jnp.where(x > 0, x, x * slope)


@rule(aten.hardshrink_backward, aten.softshrink_backward, promote=Promotion.COMMON)
def shrink_backward(grad: Array, x: Array, threshold: Scalar) -> Array:
    return jnp.where(jnp.abs(x) <= threshold, 0, grad)


def _rrelu_meta(x: torch.Tensor, noise: torch.Tensor, *_: Any) -> torch.Tensor:
    require_floating("rrelu", x)
    require(x.shape == noise.shape, f"noise must have the input's shape {list(x.shape)}, but got {list(noise.shape)}")
    return torch.empty_like(x, device="meta")


def _is_training(*arguments: Any) -> bool:
    return arguments[4]


@rule(aten.rrelu_with_noise, meta=_rrelu_meta, mutates=["noise"], mutates_when=_is_training, random_when=_is_training)
def rrelu(
    x: Array, noise: Array, low: Scalar, high: Scalar, training: bool, generator: None, *, rng: Array
) -> tuple[Array, Array | None]:
    dtype = opmath(x.dtype)
    low, high = convert(low, dtype), convert(high, dtype)
    if not training:
        return leaky_relu(widen(x), (low + high) / 2), None
    slopes = jnp.where(x <= 0, jax.random.uniform(rng, x.shape, dtype, low, high), 1).astype(x.dtype)
    return x * slopes, slopes


@decomposition(aten._add_relu)
def add_relu(a: torch.Tensor, b: Any, alpha: Any = 1) -> torch.Tensor:
    return torch.add(a, b, alpha=alpha).relu()


@decomposition(aten.glu_jvp)
def glu_tangent(result: torch.Tensor, x: torch.Tensor, tangent: torch.Tensor, dim: int) -> torch.Tensor:
    gate, (of_value, of_gate) = x.chunk(2, dim)[1].sigmoid(), tangent.chunk(2, dim)
    return of_value * gate + result * (1 - gate) * of_gate


@decomposition(aten._masked_softmax)
def masked_softmax(x: torch.Tensor, mask: torch.Tensor, dim: int | None, mask_type: int | None) -> torch.Tensor:
    if mask_type == 1 and mask.dim() == 2 and x.dim() == 4:  # It has a row of keys for each sequence.
        mask = mask[:, None, None]
    return x.masked_fill(mask, -torch.inf).softmax(-1 if dim is None else dim)


@decomposition(aten._masked_softmax_backward)
def masked_softmax_backward(grad: torch.Tensor, y: torch.Tensor, mask: torch.Tensor, dim: int | None) -> torch.Tensor:
    products = (grad * y).masked_fill(mask, 0)
    return (products - y * products.sum(-1 if dim is None else dim, keepdim=True)).masked_fill(mask, 0)
