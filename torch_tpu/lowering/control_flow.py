"""Computations that choose between bodies, repeat one, or give one its random state."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from torch_tpu.lowering import context
from torch_tpu.lowering.captured_graph import CapturedGraph
from torch_tpu.lowering.ir import Inputs
from torch_tpu.lowering.rule_call import random_key

# Each turn of a loop draws from a range of offsets of its own, far above any that a generator reaches.
_OFFSETS_PER_TURN = 1 << 40
_TURNS_PER_SEED = (1 << 64) // _OFFSETS_PER_TURN
_OFFSETS_PER_DRAW = 4  # As in csrc/device/generator.h.


def _apart(body: CapturedGraph, inputs: Inputs) -> tuple[list[Array], Array]:
    """Traces a body whose flags must leave through XLA's control flow as a value."""
    with context.tracing(context.current().target) as trace:
        return body(inputs), jnp.array(trace.flags, bool)


def _checks(body: CapturedGraph, inputs: Inputs) -> list[context.Check]:
    with context.tracing(context.current().target) as trace:
        jax.eval_shape(lambda: body(inputs))
    return trace.checks


def _report(checks: Sequence[context.Check], flags: Array) -> None:
    context.current().checks += checks
    context.current().flags += list(flags)


@dataclasses.dataclass(frozen=True)
class Conditional:
    """Its first operand is the predicate."""

    on_true: CapturedGraph
    on_false: CapturedGraph

    def __call__(self, inputs: Inputs) -> list[Array]:
        predicate: Any = inputs.operands[0]
        inputs = inputs._replace(operands=inputs.operands[1:])
        first, second = _checks(self.on_true, inputs), _checks(self.on_false, inputs)

        def branch(body: CapturedGraph, padding: tuple[int, int]) -> tuple[list[Array], Array]:
            results, flags = _apart(body, inputs)
            return results, jnp.pad(flags, padding)

        results, flags = lax.cond(
            predicate.reshape(()) != 0,
            lambda: branch(self.on_true, (0, len(second))),
            lambda: branch(self.on_false, (len(first), 0)),
        )
        _report(first + second, flags)
        return results


def _draws_in_a_loop(compute: object) -> bool:
    """Whether the computation is a while loop, or has one at any depth that draws random numbers."""
    if isinstance(compute, CapturedGraph):
        return any(node.signature.draws and _draws_in_a_loop(node.signature.compute) for node in compute.graph.nodes)
    if isinstance(compute, Conditional):
        return _draws_in_a_loop(compute.on_true) or _draws_in_a_loop(compute.on_false)
    return _draws_in_a_loop(compute.step) if isinstance(compute, Scan) else isinstance(compute, Loop)


@dataclasses.dataclass(frozen=True)
class Loop:
    """Its first operands are carried from turn to turn. A failed check ends it."""

    condition: CapturedGraph
    step: CapturedGraph

    def _random(self, seed: Array, offset: Array, turn: Array) -> tuple[Array, Array]:
        seed, offset = seed + turn // _TURNS_PER_SEED, offset + turn * _OFFSETS_PER_TURN
        if _draws_in_a_loop(self.condition) or _draws_in_a_loop(self.step):
            # The inner loop steps through the same ranges of offsets, so each of our turns takes a seed of its own.
            seed = jax.random.bits(random_key(seed, offset), (), jnp.uint64).astype(jnp.int64)
        return seed, offset

    def __call__(self, inputs: Inputs) -> list[Array]:
        count = len(self.step.outputs)

        def inputs_of(carried: Sequence[Any], turn: Array) -> Inputs:
            random = inputs.random and self._random(*inputs.random, turn)
            return inputs._replace(operands=[*carried, *inputs.operands[count:]], random=random)

        def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
            carried, turn, _, _ = state
            carried, step_flags = _apart(self.step, inputs_of(carried, turn + 1))
            (more,), flags = _apart(self.condition, inputs_of(carried, turn + 2))
            return carried, turn + 2, more.reshape(()), jnp.concatenate([flags, step_flags])

        step_checks = _checks(self.step, inputs)
        (more,), flags = _apart(self.condition, inputs_of(inputs.operands[:count], jnp.int64(0)))
        start: Any = (
            list(inputs.operands[:count]),
            jnp.int64(0),
            more.reshape(()),
            jnp.pad(flags, (0, len(step_checks))),
        )
        carried, _, _, flags = lax.while_loop(lambda state: state[2] & ~state[3].any(), advance, start)
        _report(_checks(self.condition, inputs) + step_checks, flags)
        return carried


@dataclasses.dataclass(frozen=True)
class Scan:
    """Its operands are those that are carried, those of which each turn takes a row, and those that stay the same.

    The step gives the next carried values, and then a row of each other result. It draws what the unrolled loop would.
    """

    step: CapturedGraph
    carried_count: int
    sliced_count: int

    def __call__(self, inputs: Inputs) -> list[Array]:
        count, end = self.carried_count, self.carried_count + self.sliced_count
        sliced: Any = inputs.operands[count:end]
        checks: list[context.Check] = []

        def advance(carried: Any, turn_and_rows: tuple[Array, Any]) -> tuple[Any, Any]:
            turn, rows = turn_and_rows
            drawn = turn * self.step.draws * _OFFSETS_PER_DRAW
            random = inputs.random and (inputs.random[0], inputs.random[1] + drawn)
            with context.tracing(context.current().target) as trace:
                results = self.step(inputs._replace(operands=[*carried, *rows, *inputs.operands[end:]], random=random))
            checks[:] = trace.checks
            return results[:count], (results[count:], trace.flags)

        turns = jnp.arange(len(sliced[0]), dtype=jnp.int64)
        carried, (stacked, flags) = lax.scan(advance, list(inputs.operands[:count]), (turns, list(sliced)))
        _report(checks, jnp.array([flag.any() for flag in flags], bool))
        return [*carried, *stacked]


def random_state(inputs: Inputs) -> list[Array]:
    """The seed and offset of one draw, as a tensor."""
    assert inputs.random is not None
    return [jnp.stack(inputs.random)]


@dataclasses.dataclass(frozen=True)
class Replay:
    """Its first operand is a `random_state`, from which the body draws."""

    body: CapturedGraph

    def __call__(self, inputs: Inputs) -> list[Array]:
        state: Any = inputs.operands[0]
        return self.body(inputs._replace(operands=inputs.operands[1:], random=(state[0], state[1])))
