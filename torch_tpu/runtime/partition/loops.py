"""Finds a run of nodes that repeats: a model's layers, their backward passes, or the turns of a Python loop."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torch_tpu.lowering.ir import Graph

MANY_TURNS = 6  # So many are always worth sharing a program. Fewer must save enough compiling.
_MIN_SAVED_COST = 128
_CANDIDATES = 3
_BYTES_PER_BUFFER = 1024  # What passing one more buffer between programs is taken to cost, however small it is.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Loop(NamedTuple):
    """Positions in a list of nodes. Each turn has the same signatures; their wiring may still differ."""

    start: int
    period: int
    turns: int
    is_chained: bool  # Each turn reads what the one before it made.

    @property
    def stop(self) -> int:
        return self.start + self.period * self.turns


def _candidate_periods(symbols: NDArray[np.uint64]) -> set[int]:
    """The commonest distances between equal windows, for windows of each power of two in length."""
    periods: set[int] = set()
    windows, width = symbols, 1
    while len(windows) > width:
        order = np.argsort(windows, kind="stable")
        counts = np.bincount(np.diff(order)[np.diff(windows[order]) == 0])
        if not len(counts):
            break
        periods.update(int(gap) for gap in np.argsort(-counts, kind="stable")[:_CANDIDATES] if counts[gap])
        windows, width = windows[:-width] * _MULTIPLIER + windows[width:], 2 * width
    return periods


def _best_run(symbols: NDArray[np.uint64], costs: NDArray[np.int64]) -> tuple[int, int, int] | None:
    """The start, stop and period of the run whose repeats cost the most to compile."""
    cost_before = np.concatenate([[0], np.cumsum(costs)])
    best, most = None, 0
    for period in sorted(_candidate_periods(symbols)):
        edges = np.flatnonzero(np.diff(symbols[period:] == symbols[:-period], prepend=False, append=False))
        starts, stops = edges[::2], edges[1::2] + period
        turns = (stops - starts) // period
        saved = cost_before[stops] - cost_before[starts + period]
        saved[(turns < 2) | ((turns < MANY_TURNS) & (saved < _MIN_SAVED_COST))] = 0
        if saved[i := saved.argmax()] > most:
            best, most = (int(starts[i]), int(stops[i]), period), saved[i]
    return best


def _crossing_bytes(graph: Graph, two_turns: Sequence[int]) -> NDArray[np.int64]:
    """For each place at which a turn could start, the bytes that would pass from one turn to the next."""
    period = len(two_turns) // 2
    made = {result: (at, k) for at, i in enumerate(two_turns) for k, result in enumerate(graph.nodes[i].results)}
    lifetimes: dict[tuple[int, int], tuple[int, int]] = {}
    for at, i in enumerate(two_turns[period:], period):
        for reference in graph.nodes[i].operands:
            if reference in made and (distance := at - made[reference][0]) <= period:
                value = made[reference][0] % period, made[reference][1]
                lifetime = distance, graph.results[reference].storage_nbytes + _BYTES_PER_BUFFER
                lifetimes[value] = max(lifetime, lifetimes.get(value, lifetime))
    changes = [0] * (2 * period + 1)
    for (position, _), (distance, nbytes) in lifetimes.items():
        changes[position + 1] += nbytes
        changes[position + 1 + distance] -= nbytes
    return np.array(list(itertools.accumulate(changes[:-1]))).reshape(2, period).sum(0)


def find_loop(graph: Graph, nodes: Sequence[int], symbols: NDArray[np.uint64], costs: NDArray[np.int64]) -> Loop | None:
    """`symbols` and `costs` have an entry for each of `nodes`: a hash of its signature, and its cost to compile.

    Turns start where the least data crosses. That depends on a turn's content alone, and not on what comes before the
    loop or on how long it is, so the same loop always gets the same programs.
    """
    if (run := _best_run(symbols, costs)) is None:
        return None
    start, stop, period = run
    crossing = _crossing_bytes(graph, nodes[start : start + 2 * period])
    turns, spare = divmod(stop - start, period)
    allowed = crossing if turns >= MANY_TURNS else crossing[: spare + 1]  # A short loop cannot afford to lose a turn.
    narrowest = (start + np.flatnonzero(allowed == allowed.min())).tolist()
    start = min(narrowest, key=lambda at: symbols[at : at + period].tobytes())
    return Loop(start, period, (stop - start) // period, bool(crossing.min()))
