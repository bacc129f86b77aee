"""Counts what the runtime does in a block."""

import contextlib

import torch

import torch_tpu  # noqa: F401


@contextlib.contextmanager
def counting():
    """Yields a dict that holds, after the block, how much each of torch.tpu.metrics() grew in it.

    Work that was pending before the block is not counted. Work that is pending at its end is.
    """
    torch.tpu.synchronize()
    before, grown = torch.tpu.metrics(), {}
    yield grown
    torch.tpu.synchronize()
    grown.update({name: count - before[name] for name, count in torch.tpu.metrics().items()})
