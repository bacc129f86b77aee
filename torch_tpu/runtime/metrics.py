"""Counts since the process started."""

from collections.abc import Callable
from typing import Any

from torch_tpu.runtime import events

_counts: dict[str, Any] = {}


def _count(name: str, kind: type[events.Event], amount: Callable[[events.Event], float] = lambda _: 1) -> None:
    def add(event: events.Event) -> None:
        more = amount(event)  # First, so that no other thread runs between reading the count and writing it.
        _counts[name] += more

    _counts[name] = 0
    events.subscribe(kind, add)


_count("compiles", events.Compiled)
_count("compile_seconds", events.GraphCompiled, lambda event: event.seconds)
_count("traces", events.Traced)
_count("verified", events.Verified)
_count("cache_hits", events.Launching, lambda event: event.cache_hits)
_count("disk_hits", events.LoadedFromDisk)
_count("executions", events.Launching, lambda event: event.programs)
_count("donated_buffers", events.Launching, lambda event: event.donated_buffers)
_count("host_reads", events.CopyingToHost)
_count("cpu_fallbacks", events.Fallback, lambda event: not event.is_forbidden)


def snapshot() -> dict[str, Any]:
    return dict(_counts)
