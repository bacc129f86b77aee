"""Layer, group and weight normalisation. What has no rule here is one of PyTorch's decompositions."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_tpu.lowering.dtypes import widen
from torch_tpu.lowering.ops.arguments import require, require_floating
from torch_tpu.lowering.ops.batch_norm import statistics_dtype
from torch_tpu.lowering.ops.moments import first_finite, shifted_mean
from torch_tpu.lowering.ops.templates import empty, like
from torch_tpu.lowering.registry import aten, decomposition, rule

Tensor = torch.Tensor


def _layer_norm_meta(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    shape = list(shape)
    require(shape, "Expected normalized_shape to be at least 1-dimensional, but got normalized_shape = []")
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None and list(parameter.shape) != shape:
            raise RuntimeError(f"Expected {name} to be of same shape as normalized_shape {shape}: {parameter.shape}")
    require(
        list(x.shape[-len(shape) :]) == shape,
        f"Given normalized_shape={shape}, expected input with shape [*, {str(shape)[1:]}, but got {list(x.shape)}",
    )
    require_floating("layer_norm", x)
    size, dtype = (*x.shape[: -len(shape)], *(1 for _ in shape)), statistics_dtype(x, weight, bias)
    return empty(x.shape, x.dtype), empty(size, dtype), empty(size, dtype)


@rule(aten.native_layer_norm, meta=_layer_norm_meta)
def layer_norm(
    x: Array, shape: Sequence[int], weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, Array, Array]:
    x, axes = widen(x), tuple(range(-len(shape), 0))
    mean = shifted_mean(x, axes)
    scale = lax.rsqrt(jnp.square(x - mean).mean(axes, keepdims=True) + eps)
    y = (x - mean) * scale
    y = y if weight is None else y * widen(weight)
    return y if bias is None else y + widen(bias), mean, scale


def _layer_norm_backward_meta(grad: Tensor, x: Tensor, shape: Sequence[int], *rest: Any) -> list[Tensor | None]:
    _, _, weight, bias, wanted = rest
    results = [
        empty(x.shape, x.dtype),
        *(None if each is None else empty(shape, each.dtype) for each in (weight, bias)),
    ]
    return [result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True)]


@rule(aten.native_layer_norm_backward, meta=_layer_norm_backward_meta)
def layer_norm_backward(
    grad: Array, x: Array, shape: Sequence[int], mean: Array, scale: Array, weight: Array | None, *_: Any
) -> tuple[Array, Array, Array]:
    rows, axes = tuple(range(x.ndim - len(shape))), tuple(range(-len(shape), 0))
    mean, scale = (widen(each).reshape(*x.shape[: len(rows)], *[1] * len(shape)) for each in (mean, scale))
    grad, normalized = widen(grad), (widen(x) - mean) * scale
    weighted, share = grad if weight is None else grad * widen(weight), 1 / max(math.prod(shape), 1)
    along = normalized * ((weighted * normalized).sum(axes, keepdims=True) * share)
    grad_x = (weighted - weighted.sum(axes, keepdims=True) * share - along) * scale
    return grad_x, (grad * normalized).sum(rows), grad.sum(rows)


def _group_norm_meta(x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes: Any) -> Any:
    batch, channels, area, groups, _ = sizes
    require_floating("group_norm", x)
    require(groups > 0 and channels % groups == 0, f"Expected {channels} channels to be divisible by {groups} groups")
    require(x.numel() == batch * channels * area, f"Expected {batch} x {channels} x {area} elements: {list(x.shape)}")
    for parameter in (weight, bias):
        require(parameter is None or parameter.shape == (channels,), f"Expected weight and bias of shape [{channels}]")
    dtype = statistics_dtype(x, weight, bias)
    return like(x), empty((batch, groups), dtype), empty((batch, groups), dtype)


@rule(aten.native_group_norm, meta=_group_norm_meta)
def group_norm(
    x: Array, weight: Array | None, bias: Array | None, batch: int, channels: int, area: int, groups: int, eps: float
) -> tuple[Array, Array, Array]:
    # Only the statistics are reshaped: splitting the channels of the whole input would cost a TPU a copy of it.
    x, space = widen(x), tuple(range(2, x.ndim))

    def group_mean(values: Array) -> Array:
        return values.mean(space).reshape(batch, groups, channels // groups).mean(2)

    def spread(values: Array) -> Array:
        return lax.expand_dims(jnp.repeat(values, channels // groups, 1), space)

    first = first_finite(first_finite(x, space).reshape(batch, groups, channels // groups), [2])[..., 0]
    mean = first + group_mean(x - spread(first))  # As in `shifted_mean`.
    scale = lax.rsqrt(group_mean(jnp.square(x - spread(mean))) + eps)
    y = (x - spread(mean)) * spread(scale)
    y = y if weight is None else y * lax.expand_dims(widen(weight), (0, *space))
    return y if bias is None else y + lax.expand_dims(widen(bias), (0, *space)), mean, scale


@decomposition(aten._weight_norm_interface_backward)
def weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    direction = v / norms
    along = (grad * direction).sum_to_size(g.shape)
    return (g / norms * (grad - direction * along)).to(v.dtype), along.to(g.dtype)
