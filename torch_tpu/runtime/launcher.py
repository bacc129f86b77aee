"""Launches programs, and follows each until it has finished. All of it runs under the launch lock."""

import collections

import numpy as np
from torch._C._profiler import _RecordFunctionFast as span

from torch_tpu import _C
from torch_tpu.runtime import metrics, pjrt
from torch_tpu.runtime.faults import Fault
from torch_tpu.runtime.peers import Watchdog, order
from torch_tpu.runtime.program import Program
from torch_tpu.runtime.scalars import Scalars

# Enough for the host to record a step while the device runs the last, and few enough to bound their memory.
_MAX_IN_FLIGHT = 3


class Launcher:
    def __init__(self, client: pjrt.Client) -> None:
        self.watchdog = Watchdog()
        self._client = client
        self._scalars = Scalars(client)
        self._in_flight: collections.deque[tuple[Program, _C.Trail, float | None]] = collections.deque()
        self._lost: dict[int, Fault] = {}  # The values that faults have reached, while launches may have read them.
        self._unreported: Fault | None = None

    def make_room(self) -> bool:
        """Waits until a program may be launched. Returns False if a fault came to light, which may spoil its inputs."""
        while len(self._in_flight) >= _MAX_IN_FLIGHT and not self._lost:
            self._retire()
        if not self._lost:
            return True
        self.drain()
        return False

    def launch(self, graph: _C.Graph, program: Program) -> None:
        if program.executable is None:
            graph.skip()
            return
        trail, ranks = _C.Trail(), program.interface.ranks
        self._in_flight.append((program, trail, order.timeout if ranks else None))
        try:
            self.watchdog.check()
            run = self._client.runner(program.executable, ranks)
            with span("tpu::launch"):
                outputs = graph.launch(run, program.ports, self._scalars.of(graph, program), trail)
            if program.ports.handlers is None and not ranks:
                program.ports.handlers = pjrt.result_handlers(outputs)
        except RuntimeError as error:
            self.fail(graph, self._execution_fault(program, error))
        metrics.count("executions")
        metrics.count("donated_buffers", len(program.variant.donations))

    def fail(self, graph: _C.Graph, fault: Fault) -> None:
        self.note(fault)
        graph.fail(fault)

    def note(self, fault: Fault) -> None:
        self._unreported = self._unreported or fault

    def drain(self) -> None:
        while self._in_flight:
            self._retire()
        self._lost.clear()

    def report(self) -> None:
        """Raises the first fault that has been found since the last was raised."""
        fault, self._unreported = self._unreported, None
        if fault is not None:
            fault.throw()

    def _retire(self) -> None:
        program, trail, timeout = self._in_flight[0]
        if trail.status is not None:
            checks, failed = program.interface.checks, []
            try:
                with span("tpu::wait"):
                    self.watchdog.wait(trail.status, timeout)
                    if checks:
                        failed = np.flatnonzero(self._client.download(trail.status)).tolist()
                    else:
                        trail.status.block_until_ready()
            except RuntimeError as error:
                fault = self._execution_fault(program, error)
                self.note(fault)
                self._lose(trail, [fault] * len(program.variant.outputs))
            else:
                if failed or self._lost:
                    self._spread(program, trail, failed)
        self._in_flight.popleft()

    def _spread(self, program: Program, trail: _C.Trail, failed: list[int]) -> None:
        """Loses the outputs that depend on a failed check, or on an input that is lost."""
        inputs = trail.input_ids()
        causes = {i: self._lost[value] for i, value in enumerate(inputs) if value in self._lost}
        causes |= {len(inputs) + i: Fault.of_check(program.interface.checks[i]) for i in failed}
        if failed:
            self.note(causes[len(inputs) + failed[0]])
        sources = program.interface.sources
        self._lose(trail, [next((fault for bit, fault in causes.items() if mask >> bit & 1), None) for mask in sources])

    def _lose(self, trail: _C.Trail, faults: list[Fault] | list[Fault | None]) -> None:
        for output, (value, fault) in enumerate(zip(trail.output_ids(), faults, strict=True)):
            if fault is not None:
                self._lost[value] = fault
                trail.lose(output, fault)

    def _execution_fault(self, program: Program, error: Exception) -> Fault:
        if ranks := program.interface.ranks:
            fault = Fault.of_exception(f"A collective among ranks {list(ranks)} failed", error)
            self.watchdog.failure = self.watchdog.failure or fault.message
            return fault
        return Fault.of_exception(f"A tpu program that needs {program.interface.working_bytes:,} bytes failed", error)
