"""Losses whose targets or inputs must be checked. The others are PyTorch's decompositions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_tpu.lowering.context import fail_if
from torch_tpu.lowering.dtypes import opmath, widen
from torch_tpu.lowering.ops.arguments import check_same_dtype, require, require_floating
from torch_tpu.lowering.ops.blocks import map_in_blocks
from torch_tpu.lowering.ops.templates import empty, like_second
from torch_tpu.lowering.registry import Template, aten, rule

_NONE, _MEAN = 0, 1


def _select(x: Array | Template, target: Array, weight: Array | None, ignore_index: int) -> tuple[Array, Array]:
    """A mask of each target's class, shaped like `x`, and each target's weight.

    A mask fuses with the log-softmax on either side of it, where a gather or a scatter would not.
    """
    axis = min(1, x.ndim - 1)
    classes = x.shape[axis]
    target = target.astype(jnp.int64).reshape(x.shape[:axis] + x.shape[axis + 1 :])
    counted = target != ignore_index
    fail_if(
        counted & ((target < 0) | (target >= classes)), IndexError, f"Target is out of bounds for {classes} classes."
    )
    target = jnp.where(counted, target, -1).astype(jnp.int32)
    chosen = lax.broadcasted_iota(jnp.int32, x.shape, axis) == jnp.expand_dims(target, axis)
    weights = counted if weight is None else jnp.where(counted, weight[target], 0)
    return chosen, weights.astype(opmath(x.dtype))


def _check_classes(allowed: Sequence[torch.dtype], x: torch.Tensor, target: torch.Tensor, weight: Any, *_: Any) -> None:
    require(target.dtype in allowed, f"expected scalar type Long for the target, but found {target.dtype}")
    require_floating("nll_loss", x)
    check_same_dtype(x, weight)


@rule(aten.nll_loss_forward, check=functools.partial(_check_classes, (torch.int64, torch.uint8)))
@rule(aten.nll_loss2d_forward, check=functools.partial(_check_classes, (torch.int64,)))
def nll_loss(x: Array, target: Array, weight: Array | None, reduction: int, ignore_index: int) -> tuple[Array, Array]:
    chosen, weights = _select(x, target, weight, ignore_index)
    losses = -jnp.where(chosen, widen(x), 0).sum(min(1, x.ndim - 1)) * weights
    if reduction == _NONE and x.ndim > 1:
        return losses, jnp.zeros(())
    total = weights.sum()
    return losses.sum() / total if reduction == _MEAN else losses.sum(), total


@rule(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(
    grad: Array, x: Template, target: Array, weight: Array | None, reduction: int, ignore_index: int, total: Array
) -> Array:
    chosen, weights = _select(x, target, weight, ignore_index)
    grad = widen(grad).reshape(weights.shape if grad.size > 1 else ())
    scale = -weights * (grad / widen(total) if reduction == _MEAN else grad)
    return jnp.where(chosen, jnp.expand_dims(scale, min(1, x.ndim - 1)), 0)


def _reduce(losses: Array, reduction: int) -> Array:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


def _bce_meta(x: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None, reduction: int) -> torch.Tensor:
    require_floating("binary_cross_entropy", x)
    require(x.dtype == target.dtype, f"Found dtype {target.dtype} but expected {x.dtype}")
    require(
        x.squeeze().shape == target.squeeze().shape, f"A target of {list(target.shape)} does not fit {list(x.shape)}"
    )
    if weight is not None:
        require(torch.broadcast_shapes(x.shape, weight.shape) == x.shape, f"weight does not fit {list(x.shape)}")
    return empty(x.shape if reduction == _NONE else (), x.dtype)


@rule(aten.binary_cross_entropy, meta=_bce_meta)
def binary_cross_entropy(x: Array, target: Array, weight: Array | None, reduction: int) -> Array:
    x, target = widen(x), widen(target).reshape(x.shape)
    for name, values in (("input", x), ("target", target)):
        fail_if(~((values >= 0) & (values <= 1)), RuntimeError, f"all elements of {name} should be between 0 and 1")
    losses = (target - 1) * jnp.maximum(jnp.log1p(-x), -100) - target * jnp.maximum(jnp.log(x), -100)
    return _reduce(losses if weight is None else losses * weight, reduction)


def _check_scores(x: torch.Tensor, target: torch.Tensor) -> None:
    require(x.dim() <= 2 and all(x.shape[-1:]), f"Expected a non-empty vector or matrix, but got {list(x.shape)}")
    require_floating("A margin loss", x)
    require(target.dtype is torch.int64, f"expected scalar type Long but found {target.dtype}")


def _margin_meta(x: torch.Tensor, target: torch.Tensor, p: int, margin: float, weight: Any, reduction: int) -> Any:
    require(p in (1, 2), f"only p == 1 and p == 2 supported, but got {p}")
    _check_scores(x, target)
    check_same_dtype(x, weight)
    rows, classes = (1, 1, *x.shape)[-2:]
    require(
        target.dim() <= 1 and target.numel() == rows, f"inconsistent target size {list(target.shape)} for {rows} rows"
    )
    fits = weight is None or (weight.dim() <= 1 and weight.numel() == classes)
    require(fits, f"inconsistent weight size, expected {classes}")
    return empty([rows] if reduction == _NONE and target.dim() else (), x.dtype)


@rule(aten.multi_margin_loss, meta=_margin_meta)
def multi_margin_loss(
    x: Array, target: Array, p: int, margin: float, weight: Array | None, reduction: int, *, out: Template
) -> Array:
    return _margin_losses(widen(x), target, p, margin, weight, reduction).reshape(out.shape)


def _margin_losses(x: Array, target: Array, p: int, margin: float, weight: Array | None, reduction: int) -> Array:
    x, target = jnp.atleast_2d(x), target.reshape(-1, 1)
    classes = x.shape[1]
    fail_if((target < 0) | (target >= classes), RuntimeError, f"target out of range for {classes} classes")
    chosen = jnp.arange(classes) == target
    excess = margin - jnp.where(chosen, x, 0).sum(1, keepdims=True) + x
    excess = jnp.where(~chosen & (excess > 0), excess, 0) ** int(p)
    return _reduce((excess if weight is None else excess * weight.reshape(-1)[target]).mean(1), reduction)


@rule(aten.multi_margin_loss_backward, meta=like_second)
def multi_margin_loss_backward(
    grad: Array, x: Array, target: Array, p: int, margin: float, weight: Array | None, reduction: int
) -> Array:
    value, pull_back = jax.vjp(lambda x: _margin_losses(x, target, p, margin, weight, reduction), widen(x))
    return pull_back(widen(grad).reshape(value.shape))[0]


def _multilabel_meta(x: torch.Tensor, target: torch.Tensor, reduction: int) -> tuple[torch.Tensor, torch.Tensor]:
    _check_scores(x, target)
    fits = target.shape == x.shape or (max(x.dim(), target.dim()) <= 1 and x.numel() == target.numel())
    require(fits, f"inconsistent target size: {list(target.shape)} for input of size: {list(x.shape)}")
    return empty(x.shape[:-1] if reduction == _NONE else (), x.dtype), empty(target.shape, x.dtype)


def _label_counts(target: Array) -> Array:
    """How often each row lists each class. A row's labels end at its first -1."""
    target = jnp.atleast_2d(target)
    classes = target.shape[1]
    fail_if((target < -1) | (target >= classes), RuntimeError, f"target is out of range for {classes} classes")
    listed = jnp.cumsum(target < 0, 1, dtype=jnp.int32) == 0
    places = lax.broadcasted_iota(jnp.int32, target.shape, 0), target.astype(jnp.int32)
    return jnp.zeros(target.shape, jnp.int32).at[places].add(listed.astype(jnp.int32), mode="drop")


def _sum_over_pairs(term: Callable[[Array, Array], Array], x: Array, counts: Array) -> Array:
    """For each class, the sum of `term(shortfall, count)` over its pairs of a label and a class that is not one.

    The shortfall is how far the label's score is from leading by 1, and the count is the label's.
    """

    def of_class(own: tuple[Array, Array]) -> Array:
        score, count = (part[:, None] for part in own)
        shortfall = jnp.where(count > 0, 1 - score + x, 1 - x + score)
        is_paired = ((count > 0) != (counts > 0)) & (shortfall > 0)
        return jnp.where(is_paired, term(shortfall, (count + counts).astype(x.dtype)), 0).sum(1)

    return map_in_blocks(of_class, (x.T, counts.T), x.size).T


@rule(aten.multilabel_margin_loss_forward, meta=_multilabel_meta)
def multilabel_margin_loss(x: Array, target: Array, reduction: int, *, out: Any) -> tuple[Array, Array]:
    x, counts = jnp.atleast_2d(widen(x)), _label_counts(target)
    losses = jnp.where(counts > 0, _sum_over_pairs(jnp.multiply, x, counts), 0).mean(1)
    return _reduce(losses, reduction).reshape(out[0].shape), (counts > 0).reshape(target.shape)


@rule(aten.multilabel_margin_loss_backward, meta=like_second)
def multilabel_margin_loss_backward(grad: Array, x: Array, target: Array, reduction: int, is_target: Template) -> Array:
    scores, counts = jnp.atleast_2d(widen(x)), _label_counts(target)
    pairs = _sum_over_pairs(lambda _, count: count, scores, counts)
    share = widen(grad).reshape(-1, 1) / (scores.size if reduction == _MEAN else scores.shape[1])
    return (jnp.where(counts > 0, -pairs, pairs) * share).reshape(x.shape)
