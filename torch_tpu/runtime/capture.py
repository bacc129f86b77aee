"""Records a function of tensors as the body of one node."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from torch_tpu import _C
from torch_tpu.lowering.captured_graph import CapturedGraph, Output
from torch_tpu.lowering.ir import Graph, View


class NotCapturable(Exception):
    """The function did something that a graph cannot hold. The message says what."""

    def __init__(self, obstacle: str, is_fallback: bool = False) -> None:
        super().__init__(obstacle)
        self.is_fallback = is_fallback  # It called an op that only the CPU can run.


class Captured(NamedTuple):
    body: CapturedGraph  # Its outputs are the function's, then the new values of `written`.
    written: tuple[int, ...]  # The arguments that the function mutated.


def read_graph(graph: _C.Graph) -> Graph:
    references = [None if reference == _C.UNDEFINED else reference for reference in graph.operands()]
    return Graph.from_tape(graph.signatures(), references, graph.recomputed(), graph.ints, graph.floats)


def dense_view(tensor: torch.Tensor) -> View:
    return View.dense(tensor.dtype, tensor.shape, _C.dense_strides(tensor))


def capture(
    function: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]], arguments: Sequence[torch.Tensor], device: int
) -> Captured:
    """Runs `function` on dense placeholders for the arguments. Nothing is computed, and no generator advances."""

    def record(recording: _C.Recording) -> Captured:
        placeholders = [recording.placeholder(argument) for argument in arguments]
        views = [dense_view(placeholder) for placeholder in placeholders]
        try:
            results = list(function(list(placeholders)))
            written = tuple(i for i, placeholder in enumerate(placeholders) if not recording.holds(placeholder, i))
            graph, outputs, origins = recording.finish(results + [placeholders[i] for i in written])
        except Exception as error:
            if recording.obstacle:
                raise NotCapturable(recording.obstacle, recording.is_fallback) from error
            raise
        ends = [Output(View(*view), offset, None if to == _C.UNDEFINED else to) for view, offset, to in outputs]
        return Captured(CapturedGraph(read_graph(graph), views, origins, ends, recording.draws), written)

    return _C.with_recording(device, record)
