"""The fused optimizers, and GradScaler's ops. Every hyperparameter is a run-time number.

A kernel stands before each optimizer's rule to work out `1 - beta` and the like in double precision, as the CPU does.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch_tpu.lowering.dtypes import convert, opmath, widen
from torch_tpu.lowering.ops.arguments import require
from torch_tpu.lowering.ops.arithmetic import lerp
from torch_tpu.lowering.ops.templates import no_results
from torch_tpu.lowering.registry import Scalar, aten, define, kernel, rule

Tensors = Sequence[torch.Tensor]
Arrays = Sequence[Array]
Update = Callable[..., Sequence[Array]]

_UNSCALE = define("unscale_(Tensor(a!) grad, Tensor scale, Tensor? found_inf) -> ()")
_STEP = define(
    "optimizer_step_(str name, Tensor(a!) param, Tensor(b!)[] states, Tensor grad, Tensor? step, "
    "Tensor? found_inf, Tensor? lr, float[] numbers, bool[] flags) -> ()"
)


def _unless(found_inf: Array | None, old: Array, new: Array) -> Array:
    return new if found_inf is None else jnp.where(found_inf.reshape(()) == 1, old, convert(new, old.dtype))


@rule(_UNSCALE, meta=no_results, mutates=["grad"])
def unscale(grad: Array, scale: Array, found_inf: Array | None) -> Array:
    return _unless(found_inf, grad, widen(grad) / scale.reshape(()))


def _adam(
    decoupled: bool, param: Array, grad: Array, states: Arrays, step: Array, lr: Array, decay: Array, *numbers: Array
) -> Sequence[Array]:
    rate1, rate2, beta2, eps = numbers
    if decoupled:
        param = param * (1 - lr * decay)
    else:
        grad = _decayed(grad, param, decay)
    mean = lerp(states[0], grad, rate1)
    squares = [beta2 * states[1] + rate2 * grad * grad]
    squares += [jnp.maximum(largest, squares[0]) for largest in states[2:]]
    correction1, correction2 = (-jnp.expm1(step * jnp.log1p(-rate)) for rate in (rate1, rate2))
    return param - lr / correction1 * mean / (jnp.sqrt(squares[-1]) / jnp.sqrt(correction2) + eps), mean, *squares


def _sgd(
    nesterov: bool, is_first: bool, param: Array, grad: Array, states: Arrays, step: None, lr: Array, *numbers: Array
) -> Sequence[Array]:
    decay, momentum, rate = numbers
    grad = _decayed(grad, param, decay)
    if not states:
        return [param - lr * grad]
    velocity = grad if is_first else momentum * states[0] + rate * grad
    return param - lr * (grad + momentum * velocity if nesterov else velocity), velocity


def _adagrad(param: Array, grad: Array, states: Arrays, step: Array, lr: Array, *numbers: Array) -> Sequence[Array]:
    decay, lr_decay, eps = numbers
    grad = _decayed(grad, param, decay)
    total = states[0] + grad * grad
    return param - lr / (1 + (step - 1) * lr_decay) * grad / (jnp.sqrt(total) + eps), total


def _decayed(grad: Array, param: Array, decay: Array) -> Array:
    return jnp.where(decay == 0, grad, grad + decay * param)


_UPDATES: dict[str, Update] = {"adam": _adam, "sgd": _sgd, "adagrad": _adagrad}


@rule(_STEP, meta=no_results, mutates=["param", "states"])
def optimizer_step(
    name: str,
    param: Array,
    states: Arrays,
    grad: Array,
    step: Array | None,
    found_inf: Array | None,
    lr: Array | None,
    numbers: Sequence[Scalar],
    flags: Sequence[bool],
) -> tuple[Array, list[Array]]:
    """A node a parameter, so that those of one shape share a program. A tensor `lr` replaces the first number."""
    maximize, *options = flags
    numbers, dtype = numbers if lr is None else [lr.reshape(()), *numbers[1:]], opmath(param.dtype)
    new = _UPDATES[name](
        *options,
        widen(param),
        convert(-grad if maximize else grad, dtype),
        [convert(state, dtype) for state in states],
        None if step is None else convert(step.reshape(()), dtype),
        *(convert(number, dtype) for number in numbers),
    )
    param, *states = (_unless(found_inf, *pair) for pair in zip([param, *states], new, strict=True))
    return param, states


def _step(
    name: str,
    params: Tensors,
    grads: Tensors,
    states: Sequence[Tensors],
    steps: Tensors,
    numbers: Sequence[float],
    flags: Sequence[bool],
    *,
    lr: float | torch.Tensor,
    weight_decay: float,
    maximize: bool,
    grad_scale: torch.Tensor | None,
    found_inf: torch.Tensor | None,
) -> None:
    shapes = [param.shape for param in params]
    for tensors in (grads, *states):
        require(
            [x.shape for x in tensors] == shapes, f"The fused {name}'s gradients and state must match its parameters"
        )
    tensor_lr = lr if isinstance(lr, torch.Tensor) and not lr.is_cpu else None
    numbers = [float(lr) if tensor_lr is None else 0.0, weight_decay, *numbers]
    for i, (param, grad) in enumerate(zip(params, grads, strict=True)):
        if grad_scale is not None:
            _UNSCALE(grad, grad_scale, found_inf)
        own, step = [kind[i] for kind in states], steps[i] if steps else None
        _STEP(name, param, own, grad, step, found_inf, tensor_lr, numbers, [maximize, *flags])


def fused_adam(
    decoupled: bool,
    params: Tensors,
    grads: Tensors,
    *lists: Tensors,
    beta1: float,
    beta2: float,
    eps: float,
    amsgrad: bool,
    **common: Any,
) -> None:
    numbers = [1 - beta1, 1 - beta2, beta2, eps]
    _step("adam", params, grads, lists[: 2 + amsgrad], lists[3], numbers, [decoupled], **common)


kernel(aten._fused_adam_)(functools.partial(fused_adam, False))
kernel(aten._fused_adamw_)(functools.partial(fused_adam, True))


@kernel(aten._fused_sgd_)
def fused_sgd(
    params: Tensors,
    grads: Tensors,
    velocities: Tensors,
    *,
    momentum: float,
    dampening: float,
    nesterov: bool,
    is_first_step: bool,
    **common: Any,
) -> None:
    states = [velocities] if momentum else []
    _step("sgd", params, grads, states, [], [momentum, 1 - dampening], [nesterov, is_first_step], **common)


@kernel(aten._fused_adagrad_)
def fused_adagrad(
    params: Tensors, grads: Tensors, totals: Tensors, steps: Tensors, *, lr_decay: float, eps: float, **common: Any
) -> None:
    _step("adagrad", params, grads, [totals], steps, [lr_decay, eps], [], **common)


def _check_single(dtype: torch.dtype, **tensors: torch.Tensor) -> None:
    for name, x in tensors.items():
        require(x.numel() == 1 and x.dtype == dtype, f"{name} must be a 1-element tensor of {dtype}.")


def _unscale_meta(grads: Tensors, found_inf: torch.Tensor, inv_scale: torch.Tensor) -> None:
    _check_single(torch.float32, found_inf=found_inf, inv_scale=inv_scale)


@rule(aten._amp_foreach_non_finite_check_and_unscale_, meta=_unscale_meta, mutates=["self", "found_inf"])
def check_and_unscale(grads: Arrays, found_inf: Array, inverse: Array) -> tuple[list[Array], Array]:
    finite = jnp.array([jnp.isfinite(grad).all() for grad in grads]).all()
    return [widen(grad) * inverse.reshape(()) for grad in grads], jnp.where(finite, found_inf, 1)


def _update_scale_meta(scale: torch.Tensor, tracker: torch.Tensor, found_inf: torch.Tensor, *_: Any) -> torch.Tensor:
    _check_single(torch.float32, current_scale=scale, found_inf=found_inf)
    _check_single(torch.int32, growth_tracker=tracker)
    return scale


@rule(aten._amp_update_scale_, meta=_update_scale_meta, mutates=["self", "growth_tracker"])
def update_scale(
    scale: Array, tracker: Array, found_inf: Array, growth: Scalar, backoff: Scalar, interval: int
) -> tuple[None, Array, Array]:
    failed, successes = found_inf.reshape(()) != 0, tracker.reshape(()) + 1
    grown = scale * convert(growth, scale.dtype)
    kept = jnp.where((successes == interval) & jnp.isfinite(grown), grown, scale)
    return None, jnp.where(failed, scale * backoff, kept), jnp.where(failed | (successes == interval), 0, successes)
