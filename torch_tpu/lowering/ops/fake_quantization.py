"""Rounding to an integer grid and back, for quantization-aware training. Scales and zero points stay on the device."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch_tpu.lowering.context import fail_if
from torch_tpu.lowering.dtypes import convert, widen
from torch_tpu.lowering.ops.arguments import require, require_floating
from torch_tpu.lowering.ops.templates import empty, like_input
from torch_tpu.lowering.registry import Scalar, aten, kernel, rule

Tensor = torch.Tensor

_LEAST_SCALE = 6.1e-5  # The observer's, which is about the least normal float16.
_ZERO_POINT_OUTSIDE = "`zero_point` must be between `quant_min` and `quant_max`."


def _grid(values: Scalar, x: Array, axis: int | None = None) -> Array:
    """A scale or a zero point in float32, shaped to broadcast with `x`."""
    values = convert(values, jnp.float32).reshape(-1)
    return values[0] if axis is None else values.reshape([-1 if d == axis else 1 for d in range(x.ndim)])


def _other_axes(x: Array, axis: int | None) -> tuple[int, ...]:
    return tuple(d for d in range(x.ndim) if d != axis)


def _restore(level: Array, scale: Array, zero: Array, low: int, high: int) -> tuple[Array, Array]:
    """The value of each level once it is clamped, and whether it was in range. NaN gets the lowest level."""
    clamped = jnp.fmin(jnp.fmax(level, low), high)
    return (clamped - zero).astype(scale.dtype) * scale, (low <= level) & (level <= high)


def _fake_quantize(x: Array, scale: Array, zero: Array, low: int, high: int) -> tuple[Array, Array]:
    return _restore(zero + jnp.round(widen(x) * (1 / scale)), scale, zero, low, high)


def _meta(x: Tensor, low: int, high: int) -> tuple[Tensor, Tensor]:
    require(low <= high, f"`quant_min` should be less than or equal to `quant_max`, but got {low} and {high}")
    require_floating("fake_quantize", x)
    return like_input(x), torch.empty_like(x, dtype=torch.bool, device="meta")


def _per_tensor_meta(x: Tensor, scale: float, zero: int, low: int, high: int) -> tuple[Tensor, Tensor]:
    results = _meta(x, low, high)
    require(low <= zero <= high, _ZERO_POINT_OUTSIDE)
    return results


@rule(aten.fake_quantize_per_tensor_affine_cachemask, meta=_per_tensor_meta)
def per_tensor(x: Array, scale: Scalar, zero: int, low: int, high: int) -> tuple[Array, Array]:
    return _fake_quantize(x, _grid(scale, x), _grid(zero, x), low, high)


def _require_single(*tensors: Tensor) -> None:
    for x in tensors:
        require(x.numel() == 1, f"a Tensor with {x.numel()} elements cannot be converted to Scalar")


def _tensor_qparams_meta(x: Tensor, scale: Tensor, zero: Tensor, enabled: Tensor, low: int, high: int) -> Any:
    _require_single(scale, zero, enabled)
    return _meta(x, low, high)


def _if_enabled(enabled: Array, x: Array, values: Array, mask: Array) -> tuple[Array, Array]:
    is_off = enabled.reshape(()) == 0
    return jnp.where(is_off, x, convert(values, x.dtype)), is_off | mask


@rule(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams, meta=_tensor_qparams_meta)
def tensor_qparams(x: Array, scale: Array, zero: Array, enabled: Array, low: int, high: int) -> tuple[Array, Array]:
    return _if_enabled(enabled, x, *_fake_quantize(x, _grid(scale, x), jnp.trunc(_grid(zero, x)), low, high))


def _check_channels(x: Tensor, scale: Tensor, zero: Tensor, axis: int) -> None:
    require(scale.dtype in (torch.float32, torch.bfloat16), f"Scale must be Float or BFloat16, found {scale.dtype}")
    require(
        scale.shape == zero.shape == (x.size(axis),),
        f"Expected a scale and a zero point of shape [{x.size(axis)}], but got {list(scale.shape)} and "
        f"{list(zero.shape)}",
    )
    require(axis >= 0, f"`axis` must be between 0 and number of dimensions of input, but got {axis}")


def _per_channel_meta(x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int) -> tuple[Tensor, Tensor]:
    is_allowed = zero.dtype in (torch.int32, torch.float32, torch.float16)
    require(is_allowed, f"Zero-point must be Int32, Float, or Half, found {zero.dtype}")
    _check_channels(x, scale, zero, axis)
    return _meta(x, low, high)


@rule(aten.fake_quantize_per_channel_affine_cachemask, meta=_per_channel_meta)
def per_channel(x: Array, scale: Array, zero: Array, axis: int, low: int, high: int) -> tuple[Array, Array]:
    is_whole, scale, zero = zero.dtype == jnp.int32, _grid(scale, x, axis), _grid(zero, x, axis)
    steps = widen(x) * (1 / scale)
    if is_whole:
        fail_if((zero < low) | (zero > high), RuntimeError, _ZERO_POINT_OUTSIDE)
    level = zero + jnp.round(steps) if is_whole else jnp.round(zero + steps)
    return _restore(level, scale.astype(steps.dtype), zero, low, high)


def _learnable_meta(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, _: float) -> Tensor:
    _require_single(like_input(scale)[0], like_input(zero)[0])
    return _meta(x, low, high)[0]


def _learnable_channels_meta(x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int, _: float) -> Any:
    _check_channels(x, scale, zero, axis)
    return _meta(x, low, high)[0]


@rule(aten._fake_quantize_learnable_per_channel_affine, meta=_learnable_channels_meta)
def learnable(x: Array, scale: Array, zero: Array, axis: int | None, low: int, high: int, _: Scalar) -> Array:
    zero = jnp.clip(jnp.round(_grid(zero, x, axis)), low, high)
    return _fake_quantize(x, _grid(scale, x, axis), zero, low, high)[0]


@rule(aten._fake_quantize_learnable_per_tensor_affine, meta=_learnable_meta)
def learnable_per_tensor(x: Array, scale: Array, zero: Array, low: int, high: int, factor: Scalar) -> Array:
    return learnable(x, scale, zero, None, low, high, factor)


def _backward_meta(grad: Tensor, x: Tensor, scale: Tensor, zero: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *axis, low, high, _ = rest
    dtypes = [tensor.dtype for tensor in (grad, x, scale, zero)]
    is_allowed = x.dtype is torch.bfloat16 or set(dtypes) == {torch.float32}
    require(is_allowed, f"The gradient of learnable fake quantization takes float32 or bfloat16, but got {dtypes}")
    require(grad.shape == x.shape, f"`X` and `dY` are not the same size: {list(x.shape)} and {list(grad.shape)}")
    require(low <= 0 <= high, f"The quantization range should include 0, but is from {low} to {high}")
    return (
        like_input(x),
        empty(scale.shape if axis else [1], scale.dtype),
        empty(zero.shape if axis else [1], zero.dtype),
    )


@rule(aten._fake_quantize_learnable_per_channel_affine_backward, meta=_backward_meta)
def learnable_backward(
    grad: Array, x: Array, scale: Array, zero: Array, axis: int | None, low: int, high: int, factor: Scalar
) -> tuple[Array, Array, Array]:
    grad, x, scale, zero = widen(grad), widen(x), _grid(scale, x, axis), _grid(zero, x, axis)
    # For a whole tensor PyTorch adds a half and truncates, though its forward pass rounds.
    zero = jnp.clip(jnp.trunc(zero + 0.5) if axis is None else jnp.round(zero), low, high)
    level = jnp.round(zero + x * (1 / scale))
    values, inside = _restore(level, scale, zero, low, high)
    for_scale = jnp.where(inside, grad * (values - x) * (1 / scale), grad * (jnp.where(level > high, high, low) - zero))
    for_zero = jnp.where(inside, 0, -grad * scale)
    return grad * inside, (for_scale * factor).sum(_other_axes(x, axis)), (for_zero * factor).sum(_other_axes(x, axis))


@rule(aten._fake_quantize_learnable_per_tensor_affine_backward, meta=_backward_meta)
def learnable_per_tensor_backward(
    grad: Array, x: Array, scale: Array, zero: Array, low: int, high: int, factor: Scalar
) -> tuple[Array, Array, Array]:
    return learnable_backward(grad, x, scale, zero, None, low, high, factor)


def _choose_grid(least: Array, most: Array, low: int, high: int, symmetric: bool) -> tuple[Array, Array]:
    """The scale and zero point that cover a range and 0, as the CPU chooses them."""
    is_centred = (least < 0) & (most > 0) & symmetric
    half = (high - low) // 2
    step = jnp.maximum(least / -(half + 1), most / half)
    least = jnp.where(is_centred, step * -(half + 1), jnp.minimum(least, 0)).astype(jnp.float64)
    most = jnp.where(is_centred, step * half, jnp.maximum(most, 0)).astype(jnp.float64)
    scale = (most - least) / (high - low)
    scale = jnp.where(jnp.isinf(1 / scale.astype(jnp.float32)), 0.1, scale)
    # Either end of the range gives the zero point. They differ only if it is empty.
    from_low = abs(low) + least / scale < abs(high) - most / scale
    zero = jnp.where(is_centred, (low + high) / 2, jnp.where(from_low, low - least / scale, high - most / scale))
    return jnp.maximum(scale, _LEAST_SCALE).astype(jnp.float32), jnp.clip(jnp.round(zero), low, high)


def _observer_meta(x: Tensor, observe: Tensor, enabled: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *state, _, low, high, axis, per_row, _ = rest
    _require_single(observe, enabled)
    require(axis < x.dim(), f"ch_axis must be < self.dim(), but got {axis} for {x.dim()} dimensions")
    require(x.numel(), f"An observer needs an input with elements, but got shape {list(x.shape)}")
    require(low < high, f"`quant_min` should be less than `quant_max`, but got {low} and {high}")
    if per_row:
        require(axis == 0, f"Per-channel fused_moving_avg_obs_fake_quant is only supported on axis == 0, not {axis}")
        _check_channels(x, state[2], state[3], axis)
    count, sizes = x.size(axis) if per_row else 1, [tensor.numel() for tensor in state]
    require(set(sizes) == {count}, f"Expected a running range, scale and zero point of {count} elements: {sizes}")
    return _meta(x, low, high)


@rule(
    aten._fused_moving_avg_obs_fq_helper,
    meta=_observer_meta,
    when=lambda *arguments: arguments[3].numel() or not arguments[11],
    mutates=("running_min", "running_max", "scale", "zero_point"),
)
def observe_and_quantize(
    x: Array,
    observe: Array,
    enabled: Array,
    least: Array,
    most: Array,
    scale: Array,
    zero: Array,
    rate: Scalar,
    low: int,
    high: int,
    channel_axis: int,
    per_row: bool,
    symmetric: bool,
) -> tuple[Array, ...]:
    axis, is_on = channel_axis if per_row else None, enabled.reshape(()) != 0

    def follow(running: Array, seen: Array) -> Array:
        running, seen = running.astype(jnp.float32), seen.astype(jnp.float32).reshape(running.shape)
        moved = jnp.where(jnp.isinf(running), seen, running + convert(rate, jnp.float32) * (seen - running))
        return jnp.where(observe.reshape(()) != 0, moved, running)

    least, most = follow(least, x.min(_other_axes(x, axis))), follow(most, x.max(_other_axes(x, axis)))
    chosen = _choose_grid(least.reshape(scale.shape), most.reshape(scale.shape), low, high, symmetric)
    scale, zero = jnp.where(is_on, chosen[0], scale), jnp.where(is_on, chosen[1].reshape(zero.shape), zero)
    results = _fake_quantize(x, _grid(scale, x, axis), _grid(zero, x, axis), low, high)
    return *_if_enabled(enabled, x, *results), least, most, scale, zero


@kernel(aten._fused_moving_avg_obs_fq_helper)
def start_observing_channels(x: Tensor, observe: Tensor, enabled: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """An observer of channels starts with empty tensors, and learns their number from its first input."""
    count = x.size(rest[7])
    require(count, f"An observer needs an input with elements, but got shape {list(x.shape)}")
    for tensor, start in zip(rest, (torch.inf, -torch.inf, 1, 0), strict=False):
        tensor.resize_(count).fill_(start)
    return aten._fused_moving_avg_obs_fq_helper(x, observe, enabled, *rest)
