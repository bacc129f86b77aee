"""Takes the backend's place for a block: graphs are cut and matched to programs as ever, but nothing is launched."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_tpu import _C
from torch_tpu.runtime import events
from torch_tpu.runtime.backend import Backend
from torch_tpu.runtime.executor import Executor
from torch_tpu.runtime.faults import Fault
from torch_tpu.runtime.launcher import Launcher
from torch_tpu.runtime.planning.chips import Slice
from torch_tpu.runtime.planning.costs import Estimator
from torch_tpu.runtime.planning.ledger import Buffer, Cost, Launch, Ledger, Tensor
from torch_tpu.runtime.planning.set_up import end_of_set_up, is_product
from torch_tpu.runtime.program import Program

_ABANDONED = Fault(RuntimeError, "This tensor was made inside torch.tpu.plan, and has no values.")


def _tensor(dtype: torch.dtype, shape: Sequence[int], origin: str) -> Tensor:
    return Tensor(str(dtype).removeprefix("torch."), tuple(shape), math.prod(shape) * dtype.itemsize, origin)


class _Outputs:
    """Stands for an executable, and for what running it returns."""

    def __init__(self, buffers: Sequence[object]) -> None:
        self._buffers = buffers

    def __call__(self, arguments: list[Any]) -> "_Outputs":
        return self

    def disassemble_into_single_device_arrays(self) -> list[list[object]]:
        return [[buffer] for buffer in (*self._buffers, None)]


def settle_unrun(graph: _C.Graph, outputs: Sequence[int], stand_ins: Sequence[object]) -> None:
    """Ends a graph as a launch would, with something else in the place of each output's buffer."""
    graph.launch(_Outputs(stand_ins), _C.Ports([], list(outputs)), [], _C.Trail())


class _Bookkeeper:
    """Takes the launcher's place."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def make_room(self) -> bool:
        return True

    def drain(self) -> None:
        pass

    def report(self) -> None:
        pass

    def launch(self, graph: _C.Graph, program: Program) -> None:
        ledger, cost, signatures = self._ledger, cast(Cost, program.executable), graph.signatures()
        inputs = [buffer.tensor for buffer in graph.input_buffers()]
        donated = list(itertools.compress(inputs, graph.donatable))
        before = ledger.held_bytes
        peak = before + max(cost.working_bytes - sum(tensor.bytes for tensor in inputs), 0)
        self._settle(graph)
        ledger.reach(peak, cost.temporaries, donated)
        after = ledger.held_bytes - sum(tensor.bytes for tensor in donated)
        has_products = any(map(is_product, signatures))
        site = str(events.current_site())
        ledger.launches.append(Launch(cost, len(signatures), site, has_products, before, peak, after))

    def fail(self, graph: _C.Graph, fault: Fault) -> None:
        if fault.message not in self._ledger.refusals:
            self._ledger.refusals.append(fault.message)
        self._settle(graph)

    def _settle(self, graph: _C.Graph) -> None:
        results = [(view, signature.name) for signature in graph.signatures() for view in signature.results]
        live = list(itertools.compress(range(len(results)), graph.live))
        tensors = [_tensor(view.storage_dtype, view.storage_shape, op) for view, op in map(results.__getitem__, live)]
        settle_unrun(graph, live, [Buffer(self._ledger, tensor) for tensor in tensors])


class _Session:
    """Its public methods replace those of the backend."""

    REPLACED = ("run", "wait", "capacity", "upload", "download", "transfer", "note_fallback")

    def __init__(self, backend: Backend, target: Slice, ledger: Ledger) -> None:
        self._ledger, self._memory = ledger, target.chip.memory
        self._executor = Executor(
            backend.client, Estimator(backend.client, target), cast(Launcher, _Bookkeeper(ledger))
        )
        self._is_set_up = False
        self.wait = self._executor.wait

    def run(self, graph: _C.Graph) -> None:
        # Without gradients nothing cuts a model's initialisation from its first call, whose time would include it.
        if not self._is_set_up and (end := end_of_set_up(graph.signatures(), graph.live)) is not None:
            self._is_set_up = True
            if end:
                return graph.split([end])
        self._executor.run(graph)

    def capacity(self, device: int) -> int:
        return self._memory

    def upload(self, device: int, dtype: torch.dtype, shape: tuple[int, ...], data: memoryview) -> Buffer:
        buffer = Buffer(self._ledger, _tensor(dtype, shape, "the host"))
        self._ledger.reach(self._ledger.held_bytes)
        return buffer

    def download(self, buffer: Buffer | Fault, data: memoryview) -> None:
        if isinstance(buffer, Fault):
            buffer.throw()
        self._ledger.host_reads += 1
        np.frombuffer(data, np.uint8)[:] = 0

    def transfer(self, buffer: Buffer | Fault, device: int) -> Buffer:
        if isinstance(buffer, Fault):
            buffer.throw()
        return Buffer(self._ledger, buffer.tensor)

    def note_fallback(self, op: str) -> None:
        self._ledger.fallbacks[op, str(events.current_site())] += 1


def _note_step(ledger: Ledger, optimizer: object) -> None:
    if not torch.compiler.is_compiling():
        ledger.steps.append((id(optimizer), len(ledger.launches)))


@contextlib.contextmanager
def planning(backend: Backend, devices: Sequence[int], target: Slice, ledger: Ledger) -> Iterator[None]:
    if backend.is_planning:
        raise RuntimeError("torch.tpu.plan cannot be entered while another plan is open.")
    session = _Session(backend, target, ledger)
    for device in devices:
        _C.synchronize(device)

    def abandon_pending() -> None:
        backend.run = lambda graph: graph.fail(_ABANDONED)
        for device in devices:
            _C.flush(device)

    with contextlib.ExitStack() as undo:
        for name, value in (*((name, getattr(session, name)) for name in session.REPLACED), ("is_planning", True)):
            undo.callback(setattr, backend, name, getattr(backend, name))
            setattr(backend, name, value)
        for generator in map(_C.default_generator, devices):
            undo.callback(generator.set_state, generator.get_state())
        undo.enter_context(register_optimizer_step_post_hook(lambda optimizer, *_: _note_step(ledger, optimizer)))
        undo.callback(_C.restore_contents)
        undo.callback(abandon_pending)
        _C.set_contents_aside(lambda dtype, shape: Buffer(ledger, _tensor(dtype, shape, "before the plan")))
        ledger.reach(ledger.held_bytes)
        yield
        for device in devices:
            _C.synchronize(device)
        allocated = sum(map(torch.accelerator.memory_allocated, devices))
        ledger.unwritten_bytes = max(allocated - ledger.held_bytes, 0)
