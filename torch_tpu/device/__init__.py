"""`torch.tpu`: what `torch.cuda` is to a GPU."""

from typing import Any

import torch

from torch_tpu import _C
from torch_tpu.device import profiler
from torch_tpu.device._devices import (
    current_device,
    device,
    device_count,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_initialized,
    set_device,
    synchronize,
)
from torch_tpu.device._memory import (
    empty_cache,
    max_memory_allocated,
    mem_get_info,
    memory_allocated,
    reset_peak_memory_stats,
)
from torch_tpu.device._modes import EagerMode, Precision, eager_mode, get_eager_mode, precision, set_eager_mode
from torch_tpu.device._planning import plan
from torch_tpu.device._random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    set_rng_state,
    set_rng_state_all,
)
from torch_tpu.device._streams import Event, Stream, current_stream, default_stream, set_stream, stream
from torch_tpu.runtime import explain as _explain
from torch_tpu.runtime import metrics as _metrics

__all__ = [
    "EagerMode",
    "Event",
    "Precision",
    "Stream",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "eager_mode",
    "empty_cache",
    "explain",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_device_properties",
    "get_eager_mode",
    "get_rng_state",
    "get_rng_state_all",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "mem_get_info",
    "memory_allocated",
    "metrics",
    "plan",
    "precision",
    "profiler",
    "reset_peak_memory_stats",
    "seed",
    "set_device",
    "set_eager_mode",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stream",
    "synchronize",
]

# PyTorch looks for these two on a device's module.
_lazy_init = init
_is_in_bad_fork = _C.in_bad_fork
# Activation checkpointing saves a device's random state only if this is true. Ours needs no runtime.
_initialized = True


def metrics() -> dict[str, Any]:
    """Counts since the process started, such as `compiles` and `cpu_fallbacks`."""
    return _metrics.snapshot()


def explain() -> str:
    """For each compile, fallback and host read, the line of code that caused it; for a recompile, what changed.

    The lines that waited longest for the compiler come first.
    """
    return _explain.report()


def get_amp_supported_dtype() -> list[torch.dtype]:
    """The dtypes that `torch.autocast("tpu")` takes."""
    return [torch.bfloat16, torch.float16]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """True: bfloat16 is a TPU's native type."""
    return True
