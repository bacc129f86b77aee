"""Random loops, whose turns share programs, run on the device and on the CPU side by side.

A turn has views, writes in place, random draws and indices that may be out of range. Some turns differ from the rest
in one wire, constant or op. Many loops share each body, so that most of their time goes to running, not compiling.
"""

import contextlib
import os
import random

import pytest
import torch

from tests.support.counting import counting
from tests.support.disturbances import Disturbances
from tests.support.parity import assert_close

PROGRAMS = int(os.environ.get("RANDOM_PROGRAMS", "100")) // int(os.environ.get("TEST_TOTAL_SHARDS", "1"))
SEED = int(os.environ.get("TEST_SHARD_INDEX", "0"))
LOOPS_PER_BODY = min(max(PROGRAMS // 100, 25), 100)
SIDE = 4

# Each takes two square matrices and a small number, and gives the new first one. Integers make every result exact.
STATEMENTS = [
    lambda x, y, n: x @ y,
    lambda x, y, n: x * n + y,
    lambda x, y, n: x.t() - y.sum(0),
    lambda x, y, n: x.add_(y.cumsum(1)),
    lambda x, y, n: (x[n % SIDE].add_(y[:, 1].clone()), x)[1],
    lambda x, y, n: (x.t()[1:3].mul_(n), x)[1],
    lambda x, y, n: (x.diagonal().copy_(y.amax(1)), x)[1],
    lambda x, y, n: torch.cat([x[2:], y[:2]]),
    lambda x, y, n: torch.where(x > y, x, y.flip(0) + n),
]
DRAW, GATHER = len(STATEMENTS), len(STATEMENTS) + 1


def draw_body(generator):
    """Statements, each with its destination, its other operand and its number. The first chains the turns."""
    rest = generator.choices(range(GATHER + 1), k=generator.randint(1, 3))
    return [(0, 0, 1, 0)] + [(kind, generator.randrange(3), generator.randrange(3), 2) for kind in rest]


def draw_turns(generator, body):
    turns = [list(body) for _ in range(generator.choice([12, 13, 17, 24, 130]))]
    for turn in generator.sample(turns[1:-1], generator.randint(0, 2)):
        kind, x, y, n = turn[at := generator.randrange(len(body))]
        bad_index = SIDE if kind == GATHER else 3
        turn[at] = generator.choice([(kind, x, (y + 1) % 3, n), (kind, x, y, 3), (kind, x, y, bad_index)])
    if generator.random() < 0.05:
        turns[6].append((2, 1, 2, 0))
    return turns


class Side:
    """One device's tensors. The CPU's side also knows which are spoilt, and takes the device's random draws."""

    def __init__(self, device, draws=None):
        self.matrices = [(torch.arange(SIDE * SIDE).view(SIDE, SIDE) % (3 + i) - 1).to(device) for i in range(3)]
        self.rows = torch.arange(SIDE + 1).to(device)
        self.spoilt, self.draws, self.kept = [False] * 3, draws, []

    def run(self, kind, x, y, n):
        first, second = self.matrices[x], self.matrices[y]
        if kind == DRAW:
            self.matrices[x] = first + (next(self.draws) if self.draws else draw())
        elif kind == GATHER:
            is_bad = n == SIDE
            self.spoilt[x] |= is_bad or self.spoilt[y]
            self.matrices[x] = first + second[self.rows[:1] if is_bad and first.is_cpu else self.rows[n : n + 1]]
        else:
            self.spoilt[x] |= self.spoilt[y] and kind != 5
            self.matrices[x] = STATEMENTS[kind](first, second, n)


def draw():
    return torch.randint(100, (SIDE, SIDE), device="tpu")


def run_loop(generator, body, seed):
    turns, keeps_each = draw_turns(generator, body), generator.random() < 0.3
    has_fault = any(kind == GATHER and n == SIDE for turn in turns for kind, _, _, n in turn)
    torch.manual_seed(seed)
    # Each draw by itself is the reference: a seed gives the same numbers wherever the graph is cut.
    draws = [draw().cpu() for turn in turns for kind, *_ in turn if kind == DRAW]
    torch.manual_seed(seed)
    expected, actual = sides = Side("cpu", iter(draws)), Side("tpu")
    with Disturbances() as disturbances, pytest.raises(IndexError) if has_fault else contextlib.nullcontext():
        for turn in turns:
            for side in sides:
                for statement in turn:
                    side.run(*statement)
                side.kept += [(side.matrices[0].clone(), side.spoilt[0])] * keeps_each
        if not has_fault:
            disturbances.signal(expected.matrices[0], actual.matrices[0], microseconds=generator.randrange(3000))
        torch.tpu.synchronize()
    everything = [[*side.kept, *zip(side.matrices, side.spoilt, strict=True)] for side in sides]
    for (value, is_spoilt), (tensor, _) in zip(*everything, strict=True):
        if is_spoilt:
            with pytest.raises(IndexError):
                tensor.cpu()
        else:
            assert_close(tensor, value)


@pytest.mark.filterwarnings("ignore:The tpu device keeps compiling")
@pytest.mark.parametrize("seed", range(SEED * PROGRAMS, (SEED + 1) * PROGRAMS, LOOPS_PER_BODY))
def test_random_loops_match_the_cpu(seed):
    body = draw_body(random.Random(seed))
    with counting() as counts:
        for own in range(seed, seed + LOOPS_PER_BODY):
            run_loop(random.Random(own), body, own)
    assert counts["executions"] > 4 * LOOPS_PER_BODY  # They were divided.
