"""Errors that come to light after the call that caused them has returned."""

import builtins
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

import torch

from torch_tpu import _compat
from torch_tpu.lowering.context import Check
from torch_tpu.lowering.ir import Graph
from torch_tpu.lowering.step_guard import keep_if
from torch_tpu.runtime import events


class Fault(NamedTuple):
    """What a lost value holds in place of a buffer. It keeps no traceback, which would keep tensors alive."""

    error: type[Exception]
    message: str

    @classmethod
    def of_check(cls, check: Check) -> "Fault":
        error = next(getattr(home, check.error) for home in (builtins, _compat.torch_c) if hasattr(home, check.error))
        return cls(error, check.message)

    @classmethod
    def of_exception(cls, what: str, error: BaseException) -> "Fault":
        text = str(error) or type(error).__name__
        exhausted = isinstance(error, torch.OutOfMemoryError) or "RESOURCE_EXHAUSTED" in text or "Out of memory" in text
        return cls(torch.OutOfMemoryError if exhausted else RuntimeError, f"{what}: {text}")

    def throw(self) -> NoReturn:
        events.emit(events.RaisingFault())
        raise self.error(self.message)


def spread(
    graph: Graph, lost_inputs: Mapping[int, Fault], failed_nodes: Mapping[int, Fault]
) -> dict[int | None, Fault]:
    """The fault of each value that depends on a lost input or a failed node, by its reference."""
    lost: dict[int | None, Fault] = {~index: fault for index, fault in lost_inputs.items()}
    for index, node in enumerate(graph.nodes):
        operands = node.operands
        if node.signature.compute is keep_if and operands[0] in lost:
            operands = operands[1:2]  # The flag was set, so the node gave the old value.
        if fault := next((lost[operand] for operand in operands if operand in lost), failed_nodes.get(index)):
            lost.update(dict.fromkeys(node.results, fault))
    return lost
