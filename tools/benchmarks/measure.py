"""Timing, counting and printing, for every row."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import torch_tpu  # noqa: F401

tpu: Any = torch.get_device_module("tpu")


class Row(NamedTuple):
    """`limit` bounds the ratio to the peer if there is one, and else the figure itself."""

    work: str
    ours: float
    unit: str
    peer: tuple[str, float] | None = None
    limit: float | None = None

    def __str__(self) -> str:
        figure, text = self.ours, f"{self.work:<58} {self.ours:>9.4g} {self.unit:<9}"
        if self.peer is not None:
            figure = self.ours / self.peer[1]
            text += f" {figure:5.2f}x {self.peer[0]} ({self.peer[1]:.4g})"
        if self.limit is not None:
            text += f"  target <= {self.limit:g}: {'met' if figure <= self.limit else 'MISSED'}"
        return text


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def interleaved(rounds: int, **contenders: Callable[[], object]) -> dict[str, float]:
    """The median seconds of each contender. They take turns, so that a slow spell of the machine hits them all."""
    for work in [*contenders.values()] * 3:
        work()
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            times[name].append(seconds(work))
    return {name: statistics.median(values) for name, values in times.items()}


def counted(name: str, work: Callable[[], object]) -> int:
    """How much one of the metrics grows during `work`."""
    before = tpu.metrics()[name]
    work()
    return tpu.metrics()[name] - before
