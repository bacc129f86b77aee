"""Losses that index by class, whose targets must be checked."""

import jax.numpy as jnp
from jax import Array, lax

from torch_tpu.lowering.context import fail_if
from torch_tpu.lowering.dtypes import opmath, widen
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


@rule(aten.nll_loss_forward, aten.nll_loss2d_forward)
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
