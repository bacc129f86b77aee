"""The object whose methods the extension calls: see csrc/graph/runtime.h and csrc/aten/frontend.h."""

import atexit
import contextlib
import warnings

import numpy as np
import torch
from torch._C._profiler import _RecordFunctionFast as span

import torch_tpu.lowering.ops  # noqa: F401  It registers the rules.
from torch_tpu import _C, _settings
from torch_tpu.lowering import registry
from torch_tpu.lowering.dtypes import to_jax
from torch_tpu.runtime import call_plans, events, metrics, op_plans, pjrt
from torch_tpu.runtime.compiler import Compiler
from torch_tpu.runtime.executor import Executor
from torch_tpu.runtime.faults import Fault
from torch_tpu.runtime.launcher import Launcher
from torch_tpu.runtime.nans import NanLauncher


def register_ops() -> None:
    """Routes to the recording kernel the ops that have been defined so far."""
    _C.register_kernels([op.name() for op in (*registry.RULES, *registry.DECOMPOSITIONS, *registry.KERNELS)])
    _C.forget_plans()


class Backend:
    plan_op = staticmethod(op_plans.plan_op)
    plan_call = staticmethod(call_plans.plan_call)
    plan_copy = staticmethod(call_plans.plan_copy)

    def __init__(self, device_count: int) -> None:
        self.client = pjrt.open_client(device_count)
        compiler = Compiler(self.client)
        if _settings.DEBUG_NANS.get():
            launcher = NanLauncher(self.client, compiler)
            self.executor = Executor(self.client, compiler, launcher, donates=False)
            self.note_op = launcher.note_op
            _C.observe_ops(True)
        else:
            self.executor = Executor(self.client, compiler, Launcher(self.client))
        self.run = self.executor.run
        self.wait = self.executor.wait
        self.capacity = self.client.capacity
        self.is_planning = False
        self._fallbacks: set[str] = set()
        register_ops()
        atexit.register(self._finish)

    def upload(self, device: int, dtype: torch.dtype, shape: tuple[int, ...], data: memoryview) -> pjrt.Buffer:
        host = np.frombuffer(data, to_jax(dtype)).reshape(shape)
        try:
            with span("tpu::copy_from_host"):
                return self.client.upload(device, host)
        except RuntimeError as error:
            Fault.of_exception(f"{host.nbytes:,} bytes cannot be copied to tpu:{device}", error).throw()

    def download(self, buffer: pjrt.Buffer | Fault, data: memoryview) -> None:
        metrics.count("host_reads")
        events.record("host read", events.current_site())
        if isinstance(buffer, Fault):
            buffer.throw()
        with span("tpu::copy_to_host"):
            host = self.client.download(buffer)
            np.frombuffer(data, host.dtype).reshape(host.shape)[...] = host

    def transfer(self, buffer: pjrt.Buffer | Fault, device: int) -> pjrt.Buffer:
        if isinstance(buffer, Fault):
            buffer.throw()
        with span("tpu::copy_between_devices"):
            return self.client.transfer(buffer, device)

    def note_fallback(self, op: str) -> None:
        site = events.current_site()
        events.record("fallback", site, op)
        if _settings.FALLBACK.get() == "error":
            raise RuntimeError(
                f"{op} has no TPU lowering, and TORCH_TPU_FALLBACK=error forbids running it on the CPU. "
                "Move its input with .cpu(), or unset the variable."
            )
        metrics.count("cpu_fallbacks")
        if op not in self._fallbacks:
            self._fallbacks.add(op)
            message = f"{op} has no TPU lowering, so it runs on the CPU. Each call waits for the device and copies."
            warnings.warn_explicit(message, UserWarning, site.file, site.line)

    def _finish(self) -> None:
        """XLA's threads must not outlive the interpreter. What is pending and was never read is dropped."""
        if not _C.in_bad_fork():
            with contextlib.suppress(KeyboardInterrupt):
                self.executor.launcher.drain()
