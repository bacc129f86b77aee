"""One of AOTAutograd's graphs as one node of the pending graph."""

import contextlib
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from torch_tpu import _C
from torch_tpu.compile._rewrite import addresses_storage, must_run_in_python, rewrite
from torch_tpu.compile._subgraph import Arguments, Plan, Subgraph
from torch_tpu.runtime.call_plans import Call
from torch_tpu.runtime.capture import NotCapturable, capture
from torch_tpu.runtime.peers import order

_parse = functools.lru_cache(1024)(json.loads)


def _storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _is_dense(tensor: torch.Tensor) -> bool:
    return torch.ops.aten.is_non_overlapping_and_dense(tensor)


def _communicates(module: fx.GraphModule) -> bool:
    """Waiting alone does not count: a rank may wait in a graph that the others do not run."""
    ops = (node.target for node in module.graph.nodes if isinstance(node.target, torch._ops.OpOverload))
    return any(op.namespace in ("_c10d_functional", "_dtensor") and op._opname != "wait_tensor" for op in ops)


def _geometry(tensor: torch.Tensor) -> list[Any]:
    return [list(tensor.shape), list(tensor.stride()), tensor.storage_offset()]


class _Outputs:
    """A node's results have storages of their own, but a graph's outputs may be views of its inputs and each other.

    So the node gives each storage once, and a recipe says how to make each output: a constant, or the index of a
    tensor among the operands and then the results, with a geometry if it is a view of that tensor.
    """

    def __init__(self, placeholders: Sequence[torch.Tensor], operands: Sequence[torch.Tensor]) -> None:
        self._operands = operands
        self._bases = list(placeholders)
        self._indices = {_storage_id(tensor): i for i, tensor in enumerate(placeholders)}

    @property
    def results(self) -> list[torch.Tensor]:
        return self._bases[len(self._operands) :]

    def recipe(self, output: Any) -> Any:
        if output is None or isinstance(output, int | float):
            return output
        if not isinstance(output, torch.Tensor) or output.device != self._bases[0].device:
            raise NotCapturable("an output that is not on the device")
        index = self._indices.setdefault(_storage_id(output), len(self._bases))
        if index == len(self._bases):
            whole = _is_dense(output) and output.nbytes == output.untyped_storage().nbytes()
            self._bases.append(output if whole else _C.whole_storage(output))
        base = self._bases[index]
        if output.is_conj() or output.is_neg() or output.dtype != base.dtype:
            raise NotCapturable("a view that as_strided cannot make")
        if _geometry(output) == _geometry(base):
            return [index]
        if index < len(self._operands) and not _is_dense(self._operands[index]):
            raise NotCapturable("a view of an input that is not dense")
        return [index, *_geometry(output)]


def _follow(recipe: Any, tensors: Sequence[torch.Tensor]) -> Any:
    if type(recipe) is not list:
        return recipe
    base = tensors[recipe[0]]
    return base if len(recipe) == 1 else base.as_strided(recipe[1], recipe[2], base.storage_offset() + recipe[3])


class GraphCall(Subgraph):
    """A graph that cannot be one node is run op by op instead. Its ops are still recorded, and still fuse."""

    name = "torch.compile"

    def __init__(self, module: fx.GraphModule, options: Mapping[str, Any], is_training_forward: bool = False) -> None:
        super().__init__()
        self._boxed_call = True  # On the instance, since AOTAutograd's wrappers copy only its __dict__.
        self.options = options
        self._is_training_forward = is_training_forward
        self._in_python = must_run_in_python(module)
        self._communicates = order.is_started and _communicates(module)
        self._addresses_storage = addresses_storage(module)
        self._module, self._constants = rewrite(module)
        self._arguments: Arguments | None = None

    def __call__(self, values: list[Any]) -> Sequence[Any]:
        # The caller gives up its references by letting us empty the list, so saved activations do not outlive the step.
        arguments = [*values, *self._constants]
        values.clear()
        self._arguments = self._arguments or Arguments(arguments)
        operands, numbers = self._arguments.split(arguments)
        if self._is_training_forward:
            with torch.enable_grad():  # As it is for the caller of the autograd function that we run in.
                for operand in operands:
                    if operand.requires_grad and operand.device.type == "tpu":
                        _C.cut_before_forward(operand)
        if self._arguments.recordable and not self._in_python:
            operands = operands or [torch.empty(0, device="tpu")]
            if self._communicates:
                with order.turn(operands[0].device.index) as token:
                    results, note = self.record(operands := [*operands, token], numbers)
            else:
                results, note = self.record(operands, numbers)
            if note:
                tensors = operands + results
                return [_follow(recipe, tensors) for recipe in _parse(note)]
        return self._module(*arguments)

    def plan(self, call: Call, numbers: Sequence[int]) -> Plan:
        if self._addresses_storage and any(
            tensor.nbytes != tensor.untyped_storage().nbytes() or not _is_dense(tensor) for tensor in call.tensors
        ):
            raise NotCapturable("as_strided, which may reach outside an input")
        recipes: list[Any] = []
        results: list[torch.Tensor] = []

        def run(placeholders: list[torch.Tensor]) -> list[torch.Tensor]:
            assert self._arguments is not None
            outputs = _Outputs(placeholders, call.tensors)
            with order.lend(placeholders[-1]) if self._communicates else contextlib.nullcontext():
                recipes.extend(map(outputs.recipe, self._module(*self._arguments.join(placeholders, numbers))))
            results.extend(outputs.results)
            return results

        body, written = capture(run, call.tensors, call.native.device)
        return Plan(body, body.digest, results, body.draws, body.has_effect, recipes, written)
