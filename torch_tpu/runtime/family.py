"""The programs of one graph and its shapes. They differ in their constants, outputs and donations."""

import collections
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from torch_tpu import _C
from torch_tpu.lowering.ir import Graph, View
from torch_tpu.lowering.module import Variant
from torch_tpu.runtime.program import Program

# Python's collector makes liveness vary from step to step. A program that wastes no more than this, on outputs that
# nothing holds and buffers that it could have reused, is not worth compiling again.
_TOLERATED_BYTES = 16 << 20
_MAX_PROGRAMS = 6


def _indices(flags: bytes) -> list[int]:
    return np.flatnonzero(np.frombuffer(flags, np.uint8)).tolist()


def _type(view: View) -> tuple[object, ...]:
    return view.storage_dtype, view.storage_shape


class Family:
    def __init__(self, graph: Graph, donates: bool = True) -> None:
        self._donates = donates
        self._inputs, self._results = graph.inputs, graph.results
        self._constants = graph.ints
        self._constant_bytes = graph.ints.tobytes()
        self._is_runtime: NDArray[np.bool_] = np.zeros(len(graph.ints), bool)
        self._is_runtime[[i for node in graph.nodes for i in node.random]] = True
        self._programs: list[Program] = []
        self._last: tuple[bytes, bytes, Program] | None = None
        self.change = ""  # Why the last call to `find` found nothing.
        self.splits: list[int] = []  # Where to cut the graph, if it cannot be compiled whole.

    def find(self, graph: _C.Graph) -> Program | None:
        """A program that can run the graph. Integers that differ from before become run-time arguments for good."""
        if (ints := graph.ints) != self._constant_bytes:
            changed = (np.frombuffer(ints, np.int64) != self._constants) & ~self._is_runtime
            if changed.any():
                self._is_runtime |= changed
                self._programs, self._last = [], None
                self.change = "an integer or a slice's offset changed, and is now a run-time argument"
                return None
        live, donatable = graph.live, graph.donatable
        if self._last is not None and self._last[0] == live and self._last[1] == donatable:
            return self._last[2]
        masks = int.from_bytes(live, "little"), int.from_bytes(donatable, "little")
        usable = [program for program in self._programs if program.can_run(*masks)]
        if usable:
            needed = self._new_bytes(self._exact_variant(graph, _indices(live)))
            program = min(usable, key=lambda program: self._new_bytes(program.variant))
            if self._new_bytes(program.variant) - needed <= _TOLERATED_BYTES or len(self._programs) >= _MAX_PROGRAMS:
                self._last = live, donatable, program
                return program
        if self._programs:
            self.change = "other tensors were still in use when the graph was cut"
        return None

    def choose_variant(self, graph: _C.Graph) -> Variant:
        """The variant to compile. It keeps the small outputs of earlier ones, so that the family soon settles."""
        outputs = set(_indices(graph.live))
        earlier = {output for program in self._programs for output in program.variant.outputs} - outputs
        if sum(self._results[i].storage_nbytes for i in earlier) <= _TOLERATED_BYTES:
            outputs |= earlier
        return self._exact_variant(graph, sorted(outputs))

    def add(self, program: Program) -> None:
        self._programs = [program, *self._programs[: _MAX_PROGRAMS - 1]]

    def _exact_variant(self, graph: _C.Graph, outputs: Sequence[int]) -> Variant:
        free = _indices(graph.donatable) if self._donates else []
        input_storages, result_storages = graph.input_storages(), graph.result_storages()
        # A storage's old buffer goes to its new value first, which lets XLA update it in place.
        by_storage = {(input_storages[i], _type(self._inputs[i])): i for i in free}
        donations = {}
        for position, result in enumerate(outputs):
            source = by_storage.pop((result_storages[result], _type(self._results[result])), None)
            if source is not None:
                donations[position] = source
        by_type = collections.defaultdict(list)
        for source in sorted(set(free) - set(donations.values()), reverse=True):
            by_type[_type(self._inputs[source])].append(source)
        for position, result in enumerate(outputs):
            if position not in donations and (sources := by_type[_type(self._results[result])]):
                donations[position] = sources.pop()
        pairs = sorted((source, position) for position, source in donations.items())
        return Variant(tuple(np.flatnonzero(self._is_runtime).tolist()), tuple(outputs), tuple(pairs))

    def _new_bytes(self, variant: Variant) -> int:
        made = sum(self._results[i].storage_nbytes for i in variant.outputs)
        return made - sum(self._inputs[i].storage_nbytes for i, _ in variant.donations)
