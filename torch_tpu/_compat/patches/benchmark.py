"""torch.utils.benchmark.Timer discards each result, and the device would then compute nothing."""

import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.benchmark import Timer, timer

from torch_tpu import _C
from torch_tpu._compat.patches import patch


def _time_once_idle() -> float:
    torch.accelerator.synchronize()
    return timeit.default_timer()


def _init(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if len(args) < 5 and torch.accelerator.is_available():  # The fifth would be the timer.
        kwargs.setdefault("timer", _time_once_idle)
    original(*args, **kwargs)


def apply() -> None:
    if timer is timeit.default_timer:  # torch 2.12 chooses it at import, when the device may not have been loaded.
        patch(Timer, "__init__", _init)
    patch(Timer, "_timeit", lambda original, *args, **kwargs: _C.call_timed(lambda: original(*args, **kwargs)))
