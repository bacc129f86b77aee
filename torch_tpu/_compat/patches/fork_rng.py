"""In torch 2.12, `fork_rng` assumes CUDA, even for the pipeline schedules. Later releases assume the accelerator."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from torch_tpu._compat.patches import patch


def _fork_rng(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    if not torch.cuda.is_available():
        call.arguments.setdefault("device_type", "tpu")
    return original(*call.args, **call.kwargs)


def apply() -> None:
    if inspect.signature(torch.random.fork_rng).parameters["device_type"].default == "cuda":
        patch(torch.random, "fork_rng", _fork_rng)
