"""torch.cond, torch.while_loop and replayed random ops, each as one node."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_tpu.compile._subgraph import Arguments, Plan, Subgraph
from torch_tpu.lowering import control_flow
from torch_tpu.lowering.body import Body
from torch_tpu.runtime.call_plans import Call
from torch_tpu.runtime.capture import NotCapturable, capture


def _capture(
    function: Callable[..., Any], arguments: Arguments, tensors: Sequence[torch.Tensor], call: Call
) -> tuple[Body, list[torch.Tensor]]:
    """The body of a function that mutates nothing and returns only tensors on the device, and those tensors."""
    results: list[Any] = []

    def run(placeholders: list[torch.Tensor]) -> list[torch.Tensor]:
        results.extend(pytree.tree_leaves(function(*arguments.join(placeholders, call.arguments[2]))))
        if not all(isinstance(result, torch.Tensor) and result.device.type == "tpu" for result in results):
            raise NotCapturable("a result that is not on the device")
        return results

    body, written = capture(run, tensors, call.native.device)
    if written:
        raise NotCapturable("a mutated operand")
    return body, results


def _require_alike(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> None:
    if [(x.shape, x.dtype) for x in first] != [(x.shape, x.dtype) for x in second]:
        raise NotCapturable("shapes that depend on data")


class Cond(Subgraph):
    name = "torch.cond"

    def __call__(self, predicate: Any, on_true: Any, on_false: Any, operands: Sequence[Any]) -> Sequence[Any]:
        self._branches, self._arguments = (on_true, on_false), Arguments(operands)
        if isinstance(predicate, torch.Tensor) and predicate.device.type == "tpu" and self._arguments.recordable:
            tensors, numbers = self._arguments.split(operands)
            results, note = self.record([predicate, *tensors], numbers)
            if note:
                return results
        return (on_true if predicate else on_false)(*operands)

    def plan(self, call: Call, numbers: Sequence[int]) -> Plan:
        (first, results), (second, others) = (
            _capture(branch, self._arguments, call.tensors[1:], call) for branch in self._branches
        )
        _require_alike(results, others)
        compute = control_flow.Conditional(first, second)
        draws, has_effect = max(first.draws, second.draws), first.has_effect or second.has_effect
        return Plan(compute, (first.digest, second.digest), results, draws, has_effect)


class WhileLoop(Subgraph):
    name = "torch.while_loop"

    def __call__(self, condition: Any, step: Any, carried: Sequence[Any], constant: Sequence[Any]) -> Sequence[Any]:
        self._functions, self._arguments = (condition, step), Arguments([*carried, *constant])
        if self._arguments.recordable and all(isinstance(value, torch.Tensor) for value in carried):
            results, note = self.record(*self._arguments.split([*carried, *constant]))
            if note:
                return results
        return torch.ops.higher_order.while_loop(condition, step, tuple(carried), tuple(constant))

    def plan(self, call: Call, numbers: Sequence[int]) -> Plan:
        (condition, _), (step, results) = (
            _capture(function, self._arguments, call.tensors, call) for function in self._functions
        )
        _require_alike(results, call.tensors[: len(results)])
        draws, has_effect = max(condition.draws, step.draws), condition.has_effect or step.has_effect
        return Plan(control_flow.Loop(condition, step), (condition.digest, step.digest), results, draws, has_effect)


class _RandomState(Subgraph):
    name = "random_state"

    def plan(self, call: Call, numbers: Sequence[int]) -> Plan:
        return Plan(control_flow.random_state, (), [torch.empty(2, dtype=torch.int64, device="meta")], draws=1)


class RunWithRandomState(Subgraph):
    """Activation checkpointing runs a random op twice with one state. Here the state is a tensor on the device."""

    name = "run_with_rng_state"

    def __call__(self, state: torch.Tensor, op: Any, *args: Any, **kwargs: Any) -> Any:
        self._op = op
        leaves, self._spec = pytree.tree_flatten((args, kwargs))
        self._arguments = Arguments(leaves)
        tensors, numbers = self._arguments.split(leaves)
        results, note = self.record([state, *tensors], numbers)
        if not note:
            raise RuntimeError(f"{op} is not recorded as one graph on tpu, so torch.compile cannot checkpoint it.")
        tensors_left = iter(results)
        values = [next(tensors_left) if value == "tensor" else value for value in json.loads(note)]
        return values[0] if len(op._schema.returns) == 1 else values

    def plan(self, call: Call, numbers: Sequence[int]) -> Plan:
        note: list[Any] = []

        def run(*leaves: Any) -> list[torch.Tensor]:
            args, kwargs = pytree.tree_unflatten(leaves, self._spec)
            values = pytree.tree_leaves(self._op(*args, **kwargs))
            note.extend("tensor" if isinstance(value, torch.Tensor) else value for value in values)
            return [value for value in values if isinstance(value, torch.Tensor)]

        body, results = _capture(run, self._arguments, call.tensors[1:], call)
        return Plan(control_flow.Replay(body), body.digest, results, note=note)


class RunAndSaveRandomState:
    __name__ = "run_and_save_rng_state"

    def __init__(self, device: torch.device) -> None:
        self._device, self._draw, self._run = device, _RandomState(), RunWithRandomState()

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, Any]:
        (state,), _ = self._draw.record([torch.empty(0, device=self._device)])
        return state, self._run(state, op, *args, **kwargs)
