"""Memory statistics: the runtime's own on a TPU, and elsewhere the bytes of the storages that exist."""

import torch

from torch_tpu import _C, runtime
from torch_tpu.device._devices import Device, index_of


def _measured(device: Device, name: str) -> int | None:
    return runtime.current().client.memory_stats(index_of(device)).get(name) if _C.is_started() else None


def memory_allocated(device: Device = None) -> int:
    """The bytes in use."""
    return _measured(device, "bytes_in_use") or torch.accelerator.memory_allocated(index_of(device))


def max_memory_allocated(device: Device = None) -> int:
    """The most bytes that have been in use at once."""
    return _measured(device, "peak_bytes_in_use") or torch.accelerator.max_memory_allocated(index_of(device))


def reset_peak_memory_stats(device: Device = None) -> None:
    """Starts the peak afresh. A TPU's own peak cannot be reset."""
    if _C.is_started():
        torch.accelerator.reset_peak_memory_stats(index_of(device))


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The free bytes and the total."""
    total = runtime.current().client.capacity(index_of(device))
    return max(0, total - memory_allocated(device)), total


def empty_cache() -> None:
    """Frees the buffers of deleted tensors now. They would otherwise go at the next launch or transfer."""
    torch.accelerator.empty_cache()
