"""What happens around each `optimizer.step()`: a cut, and a guard that undoes the step if its gradients are spoilt."""

import threading
import weakref
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torch_tpu import _C
from torch_tpu.device._startup import usable_devices
from torch_tpu.lowering.step_guard import describe
from torch_tpu.runtime import events


class _OpenSteps(threading.local):
    def __init__(self) -> None:
        self.guards: weakref.WeakKeyDictionary[Optimizer, _C.StepGuard] = weakref.WeakKeyDictionary()


_open = _OpenSteps()


def _can_launch() -> bool:
    return not torch.compiler.is_compiling() and not _C.in_bad_fork() and not _C.is_capturing()


def _tensors(optimizer: Optimizer) -> object:
    return [group["params"] for group in optimizer.param_groups], optimizer.state


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not _can_launch():
        return None
    for device in usable_devices():
        _C.before_optimizer_step(device)
    guard = _open.guards[optimizer] = _C.StepGuard(_tensors(optimizer))

    def watch_gradients() -> None:
        guard.watch([parameter.grad for group in optimizer.param_groups for parameter in group["params"]], describe)

    if not callable(closure := args[1] if len(args) > 1 else kwargs.get("closure")):
        watch_gradients()
        return None

    def run_and_watch(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        watch_gradients()
        return loss

    if len(args) > 1:
        return (args[0], run_and_watch, *args[2:]), kwargs
    return args, kwargs | {"closure": run_and_watch}


def _close(optimizer: Optimizer) -> None:
    if guard := _open.guards.pop(optimizer, None):
        guard.finish(_tensors(optimizer), describe)


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if _can_launch():
        _close(optimizer)
        for device in usable_devices():
            _C.after_optimizer_step(device)


def _close_all(_: events.RaisingFault) -> None:
    """An optimizer that reads a spoilt gradient ends in an exception, and its post-hooks never run."""
    for optimizer in list(_open.guards):
        _close(optimizer)


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    events.subscribe(events.RaisingFault, _close_all)
