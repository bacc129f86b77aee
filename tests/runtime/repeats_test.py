"""A block that repeats is compiled once, however often it repeats."""

import collections
import copy
import os
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.counting import compiled_sizes, counting
from tests.support.parity import assert_close, assert_matches_cpu
from torch_tpu.runtime import events


class Block(nn.Module):
    def __init__(self, width, activation=torch.tanh, dropout=0.0, checkpointed=False):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width, bias=False), nn.Linear(2 * width, width, bias=False)
        self.activation, self.dropout, self.checkpointed = activation, dropout, checkpointed

    def branch(self, x):
        return self.down(F.dropout(self.activation(self.up(x)), self.dropout))

    def forward(self, x):
        return x + 0.1 * (checkpoint(self.branch, x, use_reentrant=False) if self.checkpointed else self.branch(x))


def stack(blocks, width=4):
    return nn.Sequential(nn.Embedding(7, 4), *blocks, nn.Linear(width, 7, bias=False))


MODELS = {
    "plain": lambda depth: stack(Block(4) for _ in range(depth)),
    "checkpointed": lambda depth: stack(Block(4, checkpointed=True) for _ in range(depth)),
    "alternating": lambda depth: stack(Block(4, [torch.tanh, F.relu][i % 2]) for i in range(2 * depth)),
    "two stages": lambda depth: stack(
        [*(Block(4) for _ in range(depth)), nn.Linear(4, 6, bias=False), *(Block(6) for _ in range(depth))], 6
    ),
}


def train(model, steps=2, compiled=False, **options):
    device = next(model.parameters()).device
    optimizer, tokens = torch.optim.AdamW(model.parameters(), **options), torch.arange(5).to(device)
    forward = torch.compile(model, backend="tpu", fullgraph=True) if compiled else model
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(F.cross_entropy(forward(tokens), tokens))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return losses


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in MODELS), ("plain", {"compiled": True}), ("plain", {"fused": True})],
    ids=str,
)
def test_training_compiles_the_same_at_8_layers_as_at_32(name, options):
    found = []
    for depth in (8, 32):
        torch.manual_seed(0)
        expected = MODELS[name](depth)
        model = copy.deepcopy(expected).to("tpu")
        with compiled_sizes() as sizes:
            losses = train(model, **options)
        assert_close(losses, train(expected))
        found.append(sizes)
    assert found[0] == found[1]


@pytest.mark.parametrize(("depth", "blocks_a_layer"), [(8, 1), (3, 4)], ids=["deep", "shallow"])
def test_the_optimizers_first_step_does_not_compile_the_model_again(depth, blocks_a_layer):
    def programs(steps):
        activations = [torch.tanh, F.relu, F.silu, F.gelu][:blocks_a_layer] * depth
        with compiled_sizes() as sizes:
            train(stack(Block(4, activation) for activation in activations).to("tpu"), steps)
        return collections.Counter(sizes)

    added = programs(2) - programs(1)
    assert added.total() <= 3 and max(added) < 16  # An update for each shape of parameter.


def test_initialisation_compiles_a_program_a_shape_and_draws_what_a_whole_program_does(monkeypatch):
    def initialise(depth):
        torch.manual_seed(0)
        with compiled_sizes() as sizes, torch.device("tpu"):
            model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(depth)))
        return list(model.parameters()), sizes

    (parameters, sizes), (_, deeper) = initialise(8), initialise(32)
    assert sizes == deeper and len(sizes) == 2
    monkeypatch.setenv("TORCH_TPU_WHOLE_PROGRAMS", "1")
    assert_close(parameters, initialise(8)[0], rtol=0, atol=0)


@pytest.mark.parametrize("compiled", [False, True])
def test_whole_programs_are_one_launch_a_step_and_drop_out_the_same(monkeypatch, compiled):
    def run():
        torch.manual_seed(0)
        model = stack(Block(4, dropout=0.5) for _ in range(8)).to("tpu")
        with counting() as counts, torch.autocast("tpu", enabled=not compiled):
            losses = train(model, steps=1, compiled=compiled)
        return losses, counts["executions"]

    losses, launches = run()
    monkeypatch.setenv("TORCH_TPU_WHOLE_PROGRAMS", "1")
    expected, whole_launches = run()
    assert launches > 16 and whole_launches == 1
    assert_close(losses, expected)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("keeps_predictions", [False, True])
def test_an_unread_evaluation_loop_compiles_nothing_for_a_new_length(compiled, keeps_predictions):
    expected = stack([Block(4)]).requires_grad_(False)
    model, data = copy.deepcopy(expected).to("tpu"), torch.arange(300) % 7
    model = torch.compile(model, backend="tpu") if compiled else model

    def evaluate(model, data, turns):
        total, predictions = torch.zeros((), device=data.device), []
        for turn in range(turns):
            logits = model(tokens := data[3 * turn : 3 * turn + 3].clone())
            if keeps_predictions:
                predictions.append(logits.argmax(1))
            else:
                total += F.cross_entropy(logits, tokens)
        return [x.tolist() for x in predictions], (total / turns).item()

    evaluate(model, there := data.to("tpu"), 20)
    with counting() as counts:
        for turns in (57, 100):
            assert_close(evaluate(model, there, turns), evaluate(expected, data, turns), rtol=1e-5, atol=0)
    assert counts["compiles"] == 0


def test_a_python_loop_over_a_cell_compiles_the_same_at_any_length():
    def unrolled(xs, weight):
        state = torch.zeros_like(xs[0])
        for x in xs:
            state = torch.tanh(state @ weight + x)
        return state

    found = []
    for turns in (20, 100):
        with compiled_sizes() as sizes:
            assert_matches_cpu(unrolled, torch.randn(turns, 2, 3), (torch.randn(3, 3) / 4).requires_grad_())
        found.append(sizes)
    assert found[0] == found[1]


def test_a_fault_in_one_turn_spoils_that_turn_and_those_after_it():
    table, indices = torch.arange(4.0).to("tpu"), torch.tensor([1] * 9 + [4] + [1] * 9).to("tpu")
    totals = [torch.zeros(1).to("tpu")]
    for turn in range(len(indices)):
        totals.append(totals[-1] + table[indices[turn : turn + 1]])
    with pytest.raises(IndexError):
        torch.tpu.synchronize()
    assert [total.item() for total in totals[:10]] == list(range(10))
    for total in totals[10:]:
        with pytest.raises(IndexError):
            total.item()


def test_programs_compile_at_the_same_time(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    together, met = threading.Barrier(2, timeout=60), []

    def meet(_):
        if len(met) < 2:
            met.append(together.wait())

    with compiled_sizes(), events.subscribed(events.Compiling, meet), torch.no_grad():
        MODELS["plain"](8).to("tpu")(torch.arange(5).to("tpu")).cpu()
    assert sorted(met[:2]) == [0, 1]
