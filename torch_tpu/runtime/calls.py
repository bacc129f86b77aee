"""A schedule in the form that the extension dispatches: calls that read and write a table of buffers.

The table starts with the graph's inputs, the run-time numbers, and a flag for each guarded optimizer step.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from torch_tpu import _C
from torch_tpu._lru import Lru
from torch_tpu.lowering import step_guard
from torch_tpu.lowering.module import status_size
from torch_tpu.runtime import pjrt
from torch_tpu.runtime.schedule import Schedule, Step

_FLAG = jax.ShapeDtypeStruct((), bool)

# Gives the buffer of a small array from its dtype and bytes. Equal arrays share one, and no program donates it.
Upload = Callable[[str, bytes], pjrt.Buffer]


class Causes(NamedTuple):
    """What could have spoilt some of a graph's values."""

    checks: list[tuple[int, bytes]]  # A call, and a mask over its status.
    inputs: list[int]


def _status(checks: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((status_size(checks),), bool)


class _Numbers:
    """The run-time numbers of one dtype, for every call that takes some."""

    def __init__(self, dtype: str, indices: Sequence[Sequence[int]]) -> None:
        self.dtype = dtype
        self._indices = np.array([i for own in indices for i in own], np.intp)
        ends = itertools.accumulate(len(own) * np.dtype(dtype).itemsize for own in indices)
        self._slices = list(itertools.starmap(slice, itertools.pairwise([0, *ends])))
        self._last: tuple[bytes | None, list[pjrt.Buffer]] = None, []

    def buffers(self, recorded: bytes, expand: Callable[[bytes], NDArray[Any]], upload: Upload) -> list[pjrt.Buffer]:
        if recorded != self._last[0]:
            with np.errstate(over="ignore"):
                data = expand(recorded)[self._indices].astype(self.dtype).tobytes()
            pieces = list(map(data.__getitem__, self._slices))
            uploaded = {piece: upload(self.dtype, piece) for piece in dict.fromkeys(pieces)}
            self._last = recorded, list(map(uploaded.__getitem__, pieces))
        return self._last[1]


class Calls:
    def __init__(
        self, schedule: Schedule, client: pjrt.Client, device: int, combiner: Callable[[int], pjrt.Executable]
    ) -> None:
        """`combiner` gives the program that adds a status of some size, under a mask, to a flag."""
        self.inlined, self.graph = schedule.inlined, schedule.inlined.graph
        self._client, self._device = client, device
        self.steps: list[Step | None] = []  # Of each call. None is a combiner's.
        self.outputs: list[int] = []  # The references of the live results, in the order in which they are made.
        self.collectives: list[tuple[int, Step]] = []
        self._slots: dict[object, int] = {~i: i for i in range(len(self.graph.inputs))}
        self._causes: Lru[tuple[int, ...], Causes] = Lru(8)
        steps = [step for step in schedule.steps if step.program.executable is not None]
        self.program_count = len(steps)
        self.donation_count = sum(len(step.choice.variant.donations) for step in steps)
        self.has_checks = any(step.program.interface.checks for step in steps)

        self._numbers = []
        for dtype in ("int64", "float32", "float64"):
            if takers := {i: own for i, step in enumerate(steps) if (own := self._indices(step, dtype))}:
                self._numbers.append(_Numbers(dtype, list(takers.values())))
                self._assign(*((dtype, i) for i in takers))
        guards = {
            node: step_guard.upstream(self.graph, self.graph.nodes[node].operands)
            for step in steps
            for node in step.part.nodes
            if self.graph.nodes[node].signature.compute is step_guard.any_failed
        }
        self.guarded_inputs = [inputs for _, inputs in guards.values()]
        self._assign(*(("flag", node) for node in guards))

        # Each call: its executable, the templates of its outputs, and the keys of its arguments and outputs.
        calls: list[tuple[pjrt.Executable, list[Any], list[Any], list[Any]]] = []
        self._masks: list[bytes] = []
        for index, step in enumerate(steps):
            flags = []
            for node in (node for node in step.part.nodes if node in guards):
                flag: object = "flag", node
                for call, mask in self._checks_among(guards[node][0]):
                    arguments = [("status", call), ("mask", len(self._masks)), flag]
                    flag = "combined", len(calls)
                    calls.append((combiner(len(mask)), [_FLAG, _status(0)], arguments, [flag, ("status", len(calls))]))
                    self._masks.append(mask)
                    self.steps.append(None)
                flags.append(flag)
            numbers = [(kind.dtype, index) for kind in self._numbers if (kind.dtype, index) in self._slots]
            results = [step.part.results[i] for i in step.choice.variant.outputs]
            templates = [self.graph.results[result].storage_template for result in results]
            templates.append(_status(len(step.program.interface.checks)))
            arguments = [*step.part.inputs, *numbers, *flags]
            calls.append((step.program.executable, templates, arguments, [*results, ("status", len(calls))]))
            if step.program.interface.ranks:
                self.collectives.append((len(self.steps), step))
            self.steps.append(step)
        self._assign(*(("mask", i) for i in range(len(self._masks))))
        self.sequence = self._bind(calls, schedule.live)

    def arguments(self, graph: _C.Graph, flags: list[pjrt.Buffer], upload: Upload) -> list[pjrt.Buffer]:
        """The start of the table, for one launch."""
        table = self._client.current(graph.input_buffers())
        for numbers in self._numbers:
            if numbers.dtype == "int64":
                table += numbers.buffers(graph.ints, self._ints, upload)
            else:
                table += numbers.buffers(graph.floats, self._floats, upload)
        return table + flags + [upload("bool", mask) for mask in self._masks]

    def causes(self, outputs: tuple[int, ...]) -> Causes:
        def find() -> Causes:
            nodes, inputs = step_guard.upstream(self.graph, [self.outputs[i] for i in outputs])
            return Causes(self._checks_among(nodes), inputs)

        return self._causes.get_or_make(outputs, find)

    def _ints(self, recorded: bytes) -> NDArray[np.int64]:
        return np.frombuffer(recorded + bytes(8), np.int64)[self.inlined.int_sources] + self.inlined.int_addends

    def _floats(self, recorded: bytes) -> NDArray[np.float64]:
        return np.frombuffer(recorded + self.inlined.float_constants.tobytes())[self.inlined.float_sources]

    @staticmethod
    def _indices(step: Step, dtype: str) -> Sequence[int]:
        if dtype == "int64":
            return [step.part.ints[i] for i in step.choice.variant.runtime_ints]
        return step.part.floats if dtype in step.program.interface.float_dtypes else []

    def _assign(self, *keys: object) -> list[int]:
        return [self._slots.setdefault(key, len(self._slots)) for key in keys]

    def _checks_among(self, nodes: set[int]) -> list[tuple[int, bytes]]:
        """For each call so far that has checks of these nodes, a mask over its status."""
        found = []
        for call, step in enumerate(self.steps):
            if step and any(mask := [step.part.nodes[i] in nodes for i in step.program.interface.check_nodes]):
                found.append((call, bytes(mask).ljust(status_size(len(mask)), b"\0")))
        return found

    def _bind(self, calls: Sequence[tuple[Any, ...]], live: dict[int, int]) -> _C.CallSequence:
        handler = functools.partial(self._client.result_handler, self._device)
        last_use = {key: index for index, (*_, arguments, outputs) in enumerate(calls) for key in arguments + outputs}
        bound = []
        for index, (executable, templates, arguments, outputs) in enumerate(calls):
            step = self.steps[index]
            handlers = None if step and step.program.interface.ranks else list(map(handler, templates))
            released = self._assign(*(key for key in arguments + outputs if last_use[key] == index))
            settled = [key for key in outputs if key in live]
            results = [(live[key], self._assign(key)[0]) for key in settled]
            reads, writes = self._assign(*arguments), self._assign(*outputs)
            bound.append(_C.ProgramCall(executable.execute_sharded, handlers, reads, writes, released, results))
            self.outputs += settled
        return _C.CallSequence(bound, len(self._slots))
