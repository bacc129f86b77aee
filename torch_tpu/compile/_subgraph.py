"""A Python callable that is recorded as one node, and planned again only for new shapes or numbers."""

import abc
import itertools
import json
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_tpu.lowering import registry
from torch_tpu.lowering.ir import Inputs
from torch_tpu.runtime.call_plans import Call, CallPlan
from torch_tpu.runtime.capture import NotCapturable
from torch_tpu.runtime.op_plans import PLANNERS

# The string is the subgraph's note to itself. The kernel's cache keeps it with the signature, and so bounds both.
_CALL = registry.define("call(int subgraph, Tensor[] operands, int[] numbers) -> (Tensor[], str)")

_subgraphs: weakref.WeakValueDictionary[int, "Subgraph"] = weakref.WeakValueDictionary()
_ids = itertools.count()


class Plan(NamedTuple):
    compute: Callable[[Inputs], Sequence[Any]]
    digest: object  # Of all that `compute` depends on.
    results: Sequence[torch.Tensor]  # Only their layouts count.
    draws: int = 0
    has_effect: bool = False
    note: object = ()
    written: Sequence[int] = ()


class Subgraph(abc.ABC):
    name: str
    options: Mapping[str, Any] = {}

    def __init__(self) -> None:
        self._id = next(_ids)
        self.__name__ = type(self).__name__  # FX names its targets.
        _subgraphs[self._id] = self

    @abc.abstractmethod
    def plan(self, call: Call, numbers: Sequence[int]) -> Plan:
        """Raises NotCapturable if the call cannot be one node."""

    def record(self, operands: Sequence[torch.Tensor], numbers: Sequence[int] = ()) -> tuple[list[torch.Tensor], str]:
        """The node's results and the plan's note as JSON, or an empty string if it cannot be recorded."""
        return _CALL(self._id, operands, numbers)


class Arguments:
    """Separates the tensors among some arguments from the integers, and puts them together again."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._values = [value if not isinstance(value, torch.Tensor | int) else None for value in values]
        self._tensors = [i for i, value in enumerate(values) if isinstance(value, torch.Tensor)]
        self._numbers = [i for i, value in enumerate(values) if isinstance(value, int)]
        self._types = [type(values[i]) for i in self._numbers]
        on_device = all(values[i].device.type == "tpu" for i in self._tensors)
        self.recordable = on_device and all(value is None for value in self._values)

    def split(self, values: Sequence[Any]) -> tuple[list[torch.Tensor], list[int]]:
        return [values[i] for i in self._tensors], [values[i] for i in self._numbers]

    def join(self, tensors: Sequence[torch.Tensor], numbers: Sequence[int]) -> list[Any]:
        values: list[Any] = list(self._values)
        for i, tensor in zip(self._tensors, tensors, strict=False):
            values[i] = tensor
        for i, kind, number in zip(self._numbers, self._types, numbers, strict=True):
            values[i] = kind(number)
        return values


def _plan(call: Call) -> CallPlan:
    subgraph = _subgraphs[call.arguments[0]]
    try:
        plan = subgraph.plan(call, call.arguments[2])
    except NotCapturable:
        return lambda arguments: ([], "")
    call.name = subgraph.name
    return call.signature(
        [list(plan.results), json.dumps(plan.note)],
        plan.written,
        plan.digest,
        compute=plan.compute,
        draws=plan.draws,
        has_effect=plan.has_effect,
        options=subgraph.options,
    )


PLANNERS[_CALL] = _plan
