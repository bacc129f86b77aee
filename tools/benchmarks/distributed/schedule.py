"""Reads from a scheduled HLO module how much computation runs while a collective is in flight."""

import re
from typing import NamedTuple

_KINDS = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
# The compiler splits a collective that it can overlap into a start and a done, and wraps some others in fusions.
_EDGE = re.compile(rf"^\s*(?:ROOT )?%?(?:async-collective|{_KINDS})-(start|done)\b")
_BLOCKING = re.compile(rf" (?:{_KINDS})\(|calls=%?(?:all-reduce-scatter|{_KINDS})")
_CYCLES = re.compile(r'"estimated_cycles":"(\d+)"')


class Overlap(NamedTuple):
    blocking: int  # Collectives during which nothing else runs.
    overlapped: int
    share: float  # Of the estimated cycles of computation, those with a collective in flight.


def measure(text: str) -> Overlap:
    blocking = overlapped = in_flight = cycles = covered = 0
    for line in text.partition("\nENTRY ")[2].splitlines():
        if edge := _EDGE.match(line):
            overlapped += edge[1] == "start"
            in_flight += 1 if edge[1] == "start" else -1
        elif _BLOCKING.search(line):
            blocking += 1
        elif estimate := _CYCLES.search(line):
            cycles += int(estimate[1])
            covered += int(estimate[1]) if in_flight else 0
    return Overlap(blocking, overlapped, covered / cycles)
