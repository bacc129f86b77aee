"""Counts the devices at load, and starts the runtime at first use."""

import os
import threading
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from _torch_tpu_autoload import find_chips
from torch_tpu import _C, _settings
from torch_tpu.device._modes import EagerMode, set_eager_mode

if TYPE_CHECKING:
    from torch_tpu.runtime.backend import Backend

_backend: "Backend | None" = None
_lock = threading.RLock()


def count_devices() -> int:
    """Autograd needs the count at the first backward pass, even one on the CPU, so it cannot wait for the runtime."""
    chips = find_chips() if _settings.PLATFORM.get() in ("", "tpu") else []
    if not chips:
        return _settings.CPU_DEVICES.get()
    visible = os.environ.get("TPU_VISIBLE_CHIPS") or os.environ.get("TPU_VISIBLE_DEVICES")
    return len(visible.split(",")) if visible else len(chips)


def configure() -> None:
    _C.set_devices(count_devices(), -1)
    if _settings.LAUNCH_BLOCKING.get():
        set_eager_mode(EagerMode.DEFER_NEVER_AND_LAUNCH_BLOCKING)


def start() -> "Backend":
    global _backend
    with _lock:
        if _backend is None:
            from torch_tpu.runtime.backend import Backend

            _backend = Backend()
            register_optimizer_step_pre_hook(_before_step)
            register_optimizer_step_post_hook(_after_step)
    return _backend


def backend() -> "Backend":
    _C.start()
    return start()


def _can_launch() -> bool:
    return not torch.compiler.is_compiling() and not _C.in_bad_fork() and not _C.is_capturing()


def _before_step(*_: Any) -> None:
    """When gradients accumulate, the last backward pass is cut like those before it, and so shares their program."""
    if _can_launch():
        for device in range(_C.device_count()):
            if _C.take_accumulating(device):
                _C.flush_backward(device)


def _after_step(*_: Any) -> None:
    if _can_launch():
        for device in range(_C.device_count()):
            _C.flush(device)
        # A loop that never reads would otherwise go on training with lost weights.
        backend().executor.launcher.report()
