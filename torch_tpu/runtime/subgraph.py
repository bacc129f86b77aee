"""A Python callable that is recorded as one node, and traced again only for new shapes or numbers."""

import abc
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torch_tpu.lowering import registry
from torch_tpu.lowering.ir import Inputs
from torch_tpu.runtime.call_specs import Call, CallSpec
from torch_tpu.runtime.capture import NotCapturable
from torch_tpu.runtime.op_routes import SPECIFIERS

# The integer that it returns is a key of `_notes`, or -1 if the call cannot be one node.
_CALL = registry.define("call(int subgraph, Tensor[] operands, int[] numbers) -> (Tensor[], int)")

_subgraphs: weakref.WeakValueDictionary[int, "Subgraph"] = weakref.WeakValueDictionary()
_notes: dict[int, Any] = {}  # Each is kept for as long as its signature, so the cache of those bounds both.
_ids = itertools.count()


class Traced(NamedTuple):
    compute: Callable[[Inputs], Sequence[Any]]
    digest: object  # Of all that `compute` depends on.
    results: Sequence[Tensor]  # Only their layouts count.
    draws: int = 0
    has_effect: bool = False
    note: object = None  # Whatever `record` should return with the results.
    written: Sequence[int] = ()


class Subgraph(abc.ABC):
    name: str
    options: Mapping[str, Any] = {}

    def __init__(self) -> None:
        self._id = next(_ids)
        self.__name__ = type(self).__name__  # FX names its targets.
        _subgraphs[self._id] = self

    @abc.abstractmethod
    def trace(self, call: Call, numbers: Sequence[int]) -> Traced:
        """Raises NotCapturable if the call cannot be one node."""

    def record(self, operands: Sequence[Tensor], numbers: Sequence[int] = ()) -> tuple[list[Tensor], Any] | None:
        """The node's results and the trace's note, or None if the call cannot be one node."""
        results, key = _CALL(self._id, operands, numbers)
        return None if key < 0 else (results, _notes[key])


class Arguments:
    """Separates the tensors among some arguments from the integers, and puts them together again."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._values = [value if not isinstance(value, Tensor | int) else None for value in values]
        self._tensors = [i for i, value in enumerate(values) if isinstance(value, Tensor)]
        self._numbers = [i for i, value in enumerate(values) if isinstance(value, int)]
        self._types = [type(values[i]) for i in self._numbers]
        on_device = all(values[i].device.type == "tpu" for i in self._tensors)
        self.recordable = on_device and all(value is None for value in self._values)

    def split(self, values: Sequence[Any]) -> tuple[list[Tensor], list[int]]:
        return [values[i] for i in self._tensors], [values[i] for i in self._numbers]

    def join(self, tensors: Sequence[Tensor], numbers: Sequence[int]) -> list[Any]:
        values: list[Any] = list(self._values)
        for i, tensor in zip(self._tensors, tensors, strict=False):
            values[i] = tensor
        for i, kind, number in zip(self._numbers, self._types, numbers, strict=True):
            values[i] = kind(number)
        return values


def _signature_of(call: Call) -> CallSpec:
    subgraph, key = _subgraphs[call.arguments[0]], next(_ids)
    try:
        compute, digest, results, draws, has_effect, note, written = subgraph.trace(call, call.arguments[2])
    except NotCapturable:
        return lambda arguments: ([], -1)
    call.name, _notes[key] = subgraph.name, note
    fields = {"compute": compute, "draws": draws, "has_effect": has_effect, "options": subgraph.options}
    answer: Any = call.signature([list(results), key], written, digest, **fields)
    weakref.finalize(answer[0], _notes.pop, key)
    return answer


SPECIFIERS[_CALL] = _signature_of
