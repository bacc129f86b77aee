"""Batch normalisation, whole and in the steps between which SyncBatchNorm communicates."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_tpu.lowering.dtypes import convert, opmath, widen
from torch_tpu.lowering.ops.arguments import require, require_floating
from torch_tpu.lowering.ops.moments import first_finite, shifted_mean
from torch_tpu.lowering.ops.templates import empty, like, like_second
from torch_tpu.lowering.registry import Scalar, Template, aten, decomposition, rule

Tensor = torch.Tensor
_RUNNING = ("running_mean", "running_var")


def _axes(x: Array) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


def _count(x: Array) -> int:
    return x.size // max(x.shape[1], 1)


def _spread(values: Array, x: Array) -> Array:
    """One value a channel, shaped to broadcast with `x`."""
    return values.astype(opmath(x.dtype)).reshape(x.shape[1], *(1 for _ in x.shape[2:]))


def _moments(x: Array) -> tuple[Array, Array]:
    wide, axes = widen(x), _axes(x)
    mean = shifted_mean(wide, axes)
    if x.dtype == jnp.bfloat16:
        # Both sums are made in one pass. Taken about an element, they cancel no more digits than float32 can spare.
        shifted = wide - first_finite(wide, axes)
        return mean.reshape(-1), jnp.maximum(jnp.square(shifted).mean(axes) - jnp.square(shifted.mean(axes)), 0)
    return mean.reshape(-1), jnp.square(wide - mean).mean(axes)


def _inverse_deviation(variance: Array, eps: float) -> Array:
    inverse = lax.rsqrt(variance + eps)
    return inverse if eps else jnp.where(variance == 0, 0, inverse)


def _normalize(x: Array, weight: Array | None, bias: Array | None, mean: Array, inverse: Array) -> Array:
    y = (widen(x) - _spread(mean, x)) * _spread(inverse if weight is None else widen(inverse) * widen(weight), x)
    return y if bias is None else y + _spread(bias, x)


def _follow(running: Array | None, value: Array, momentum: Scalar) -> Array | None:
    if running is None:
        return None
    rate = convert(momentum, value.dtype)
    return rate * value + (1 - rate) * widen(running)


def _update(
    running: Sequence[Array | None], mean: Array, variance: Array, count: Array | int, momentum: Scalar
) -> tuple[Array | None, Array | None]:
    return _follow(running[0], mean, momentum), _follow(running[1], variance * count / (count - 1), momentum)


def statistics_dtype(x: Tensor, *parameters: Tensor | None) -> torch.dtype:
    """The parameters of a narrow input may be float32, and its statistics then are too."""
    dtypes = {parameter.dtype for parameter in parameters if parameter is not None} or {x.dtype}
    allowed = dtypes == {x.dtype} or (dtypes == {torch.float32} and x.element_size() == 2)
    require(allowed, f"mixed dtype: an input of {x.dtype} cannot have parameters of {sorted(map(str, dtypes))}")
    return dtypes.pop()


def _forward_meta(x: Tensor, parameters: Sequence[Tensor | None], training: bool) -> tuple[Tensor, Tensor, Tensor]:
    require_floating("batch_norm", x)
    require(x.dim() >= 2, f"batch_norm needs at least 2 dimensions, but got {x.dim()}", IndexError)
    require(x.numel() or not training, f"input tensor must have at least one element, but got {list(x.shape)}")
    for parameter in parameters:
        if parameter is not None and parameter.numel() != x.shape[1]:
            raise RuntimeError(f"batch_norm's parameters should contain {x.shape[1]} elements not {parameter.numel()}")
    size, dtype = [x.shape[1] if training else 0], statistics_dtype(x, *parameters)
    return like(x), empty(size, dtype), empty(size, dtype)


def _meta(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    mean, variance, training = rest[2:5]
    both = (mean is None) == (variance is None)
    require(both, "running_mean and running_var must either both be None or neither be None", ValueError)
    require(training or mean is not None, "running_mean must be defined in evaluation mode")
    return _forward_meta(x, rest[:4], training)


@rule(
    aten.native_batch_norm.default,
    aten._native_batch_norm_legit.default,
    meta=_meta,
    mutates=_RUNNING,
    mutates_when=lambda *arguments: arguments[5],
)
def batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    training: bool,
    momentum: Scalar,
    eps: float,
) -> tuple[Array | int | None, ...]:
    if not training:
        assert running_mean is not None and running_var is not None
        return frozen_batch_norm(x, weight, bias, running_mean, running_var, momentum, eps)
    mean, variance = _moments(x)
    inverse = _inverse_deviation(variance, eps)
    running = _update((running_mean, running_var), mean, variance, _count(x), momentum)
    return _normalize(x, weight, bias, mean, inverse), mean, inverse, *running


@rule(aten._native_batch_norm_legit_no_training, meta=lambda x, *rest: _forward_meta(x, rest[:4], False))
def frozen_batch_norm(
    x: Array, weight: Array | None, bias: Array | None, mean: Array, variance: Array, momentum: Scalar, eps: float
) -> tuple[Array, int, int]:
    return _normalize(x, weight, bias, mean, lax.rsqrt(widen(variance) + eps)), 0, 0


@rule(aten._native_batch_norm_legit.no_stats, meta=lambda x, *rest: _meta(x, *rest[:2], None, None, *rest[2:]))
def batch_norm_without_statistics(
    x: Array, weight: Array | None, bias: Array | None, training: bool, momentum: Scalar, eps: float
) -> tuple[Array | int | None, ...]:
    return batch_norm(x, weight, bias, None, None, training, momentum, eps)


@decomposition(aten._native_batch_norm_legit_functional)
def functional_batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *rest: Any) -> Any:
    mean, variance = mean.clone(), variance.clone()
    return *aten.native_batch_norm(x, weight, bias, mean, variance, *rest), mean, variance


@rule(
    aten._batch_norm_with_update,
    meta=lambda x, *rest: (*_forward_meta(x, rest[:4], True), empty([0], torch.uint8)),
    mutates=_RUNNING,
)
def batch_norm_with_update(
    x: Array, weight: Array | None, bias: Array | None, mean: Array, variance: Array, momentum: Scalar, eps: float
) -> tuple[Array | int | None, ...]:
    results = batch_norm(x, weight, bias, mean, variance, True, momentum, eps)
    return *results[:3], 0, *results[3:]


@decomposition(aten._batch_norm_no_update)
def batch_norm_no_update(x: Tensor, *rest: Any) -> Any:
    return *aten.native_batch_norm(x, *rest[:4], False, *rest[4:]), x.new_empty(0, dtype=torch.uint8)


def _gradient_sums(grad: Array, x: Array, mean: Array) -> tuple[Array, Array]:
    return widen(grad).sum(_axes(x)), (widen(grad) * (widen(x) - _spread(mean, x))).sum(_axes(x))


def _input_gradient(
    grad: Array, x: Array, mean: Array, inverse: Array, weight: Array | None, mean_dy: Array, mean_dy_xmu: Array
) -> Array:
    inverse = widen(inverse)
    along = (widen(x) - _spread(mean, x)) * _spread(mean_dy_xmu * inverse * inverse, x)
    return (widen(grad) - _spread(mean_dy, x) - along) * _spread(inverse if weight is None else inverse * weight, x)


def _backward_meta(grad: Tensor, x: Tensor, *rest: Any) -> list[Tensor | None]:
    dtype = next((parameter.dtype for parameter in rest[:5] if parameter is not None), x.dtype)
    results = like(x), empty(x.shape[1:2], dtype), empty(x.shape[1:2], dtype)
    return [result if wanted else None for result, wanted in zip(results, rest[7], strict=True)]


@rule(aten.native_batch_norm_backward, aten.batch_norm_backward, meta=_backward_meta)
def batch_norm_backward(
    grad: Array,
    x: Array,
    weight: Array | None,
    running_mean: Array,
    running_var: Array,
    mean: Array,
    inverse: Array,
    training: bool,
    eps: float,
    *_: Any,
) -> tuple[Array, Array, Array]:
    if not training:
        mean, inverse = running_mean, lax.rsqrt(widen(running_var) + eps)
    sum_dy, sum_dy_xmu = _gradient_sums(grad, x, mean)
    if training:
        grad_x = _input_gradient(grad, x, mean, inverse, weight, sum_dy / _count(x), sum_dy_xmu / _count(x))
    else:
        grad_x = widen(grad) * _spread(inverse if weight is None else inverse * weight, x)
    return grad_x, sum_dy_xmu * inverse, sum_dy


def _statistics_meta(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return empty(x.shape[1:2], dtype), empty(x.shape[1:2], dtype)


@rule(aten.batch_norm_stats, meta=_statistics_meta)
def statistics(x: Array, eps: float) -> tuple[Array, Array]:
    mean, variance = _moments(x)
    return mean, _inverse_deviation(variance, eps)


@rule(aten.batch_norm_update_stats, meta=_statistics_meta, mutates=_RUNNING)
def update_statistics(
    x: Array, running_mean: Array | None, running_var: Array | None, momentum: Scalar
) -> tuple[Array | None, ...]:
    mean, variance = _moments(x)
    return mean, variance, *_update((running_mean, running_var), mean, variance, _count(x), momentum)


@rule(aten.batch_norm_gather_stats, aten.batch_norm_gather_stats_with_counts, meta=_statistics_meta, mutates=_RUNNING)
def gather_statistics(
    x: Template,
    means: Array,
    inverses: Array,
    running_mean: Array | None,
    running_var: Array | None,
    momentum: Scalar,
    eps: float,
    counts: Array,
) -> tuple[Array | None, ...]:
    """Merges the statistics of the ranks, one a row. A rank that had no samples may have sent anything."""
    means, inverses = widen(means), widen(inverses)
    counts = jnp.broadcast_to(convert(counts, means.dtype).reshape(-1, 1), (len(means), 1))
    total = counts.sum()
    first = first_finite(means[counts.argmax(0)], [0])[0]  # As in `shifted_mean`.
    mean = first + jnp.where(counts > 0, counts * (means - first), 0).sum(0) / total
    squares = 1 / jnp.square(inverses) - eps + jnp.square(means - mean)
    variance = jnp.where(counts > 0, counts * squares, 0).sum(0) / total
    return mean, lax.rsqrt(variance + eps), *_update((running_mean, running_var), mean, variance, total, momentum)


@rule(aten.batch_norm_elemt, meta=like)
def apply_statistics(
    x: Array, weight: Array | None, bias: Array | None, mean: Array, inverse: Array, eps: float
) -> Array:
    return _normalize(x, weight, bias, mean, inverse)


def _reduce_meta(
    grad: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, weight: Tensor | None, *wanted: bool
) -> list[Tensor | None]:
    dtypes = [mean.dtype] * 2 + [(mean if weight is None else weight).dtype] * 2
    return [
        empty(x.shape[1:2], dtype) if flag else None for dtype, flag in zip(dtypes, wanted[:1] + wanted, strict=True)
    ]


@rule(aten.batch_norm_backward_reduce, meta=_reduce_meta)
def reduce_gradient(grad: Array, x: Array, mean: Array, inverse: Array, *_: Any) -> tuple[Array, ...]:
    sum_dy, sum_dy_xmu = _gradient_sums(grad, x, mean)
    return sum_dy, sum_dy_xmu, sum_dy_xmu * inverse, sum_dy


@rule(aten.batch_norm_backward_elemt, meta=like_second)
def apply_gradient(
    grad: Array,
    x: Array,
    mean: Array,
    inverse: Array,
    weight: Array | None,
    sum_dy: Array,
    sum_dy_xmu: Array,
    counts: Array,
) -> Array:
    total = counts.sum().astype(opmath(x.dtype))
    return _input_gradient(grad, x, mean, inverse, weight, sum_dy / total, sum_dy_xmu / total)
