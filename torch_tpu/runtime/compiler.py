"""Turns a graph into a program: from the disk cache, or else by lowering and compiling it."""

import concurrent.futures
import functools
import hashlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
import torch
from torch._C._profiler import _RecordFunctionFast as span

from torch_tpu import _settings
from torch_tpu._version import __version__
from torch_tpu.lowering.ir import Graph
from torch_tpu.lowering.module import Variant, lower
from torch_tpu.lowering.workarounds import compiler_options
from torch_tpu.runtime import metrics, pjrt
from torch_tpu.runtime.disk_cache import DiskCache
from torch_tpu.runtime.program import Interface, Program

_TPU_OPTIONS = ("xla_tpu_", "xla_jf_", "xla_sc_")

observers: list[Callable[[Graph, Variant], None]] = []  # Shown each program before it is compiled.


class RefusedByTarget(RuntimeError):
    """The program runs here, but the compiler of TORCH_TPU_VERIFY_TARGET refuses it."""


def _source_digest() -> str:
    """Stands for the version of the lowering, so that editing a rule can never bring back a stale program."""
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def options_of(graph: Graph) -> dict[str, Any]:
    return {name: value for node in graph.nodes for name, value in node.signature.options.items()}


class Compiler:
    def __init__(self, client: pjrt.Client) -> None:
        self._client = client
        chip = _settings.VERIFY_TARGET.get()
        self._verifier = pjrt.TpuCompiler(chip) if chip else None
        self._disk = DiskCache(_settings.CACHE_DIR.get(), _settings.CACHE_SIZE.get())
        self._flags = [os.environ.get(name) for name in ("LIBTPU_INIT_ARGS", "XLA_FLAGS")]
        # A thread of its own is away from the caller's dispatch modes and JAX traces, and lets Ctrl-C reach the caller.
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "torch_tpu compiler")
        self._interrupted: dict[tuple[str, int], concurrent.futures.Future[tuple[Program, bool]]] = {}

    @functools.cached_property
    def _versions(self) -> tuple[object, ...]:
        platforms = self._client.version, self._verifier and self._verifier.version
        return __version__, _source_digest(), torch.__version__, jax.__version__, jaxlib.__version__, platforms

    def program(self, graph: Graph, shapes: bytes, variant: Variant, device: int) -> tuple[Program, bool]:
        """The program, and whether it had to be compiled."""
        constants = np.delete(graph.ints, variant.runtime_ints).tobytes()
        setting = self._versions, self._flags, self._client.peers
        key = hashlib.sha256(repr((setting, shapes, variant, constants)).encode()).hexdigest()
        build = functools.partial(self._build, key, graph, variant, device)
        try:
            future = self._interrupted.get((key, device)) or self._thread.submit(build)
        except RuntimeError:  # The interpreter is exiting, and starts no more threads.
            return build()
        self._interrupted = {(key, device): future}
        with span("tpu::compile"):
            while not future.done():  # Ctrl-C may land on another thread, and would not end a wait with no time limit.
                concurrent.futures.wait([future], timeout=0.1)
        self._interrupted = {}
        return future.result()

    def _build(self, key: str, graph: Graph, variant: Variant, device: int) -> tuple[Program, bool]:
        wanted = options_of(graph)
        # The emulator does not know the TPU compiler's options, and a script must run on both.
        on_tpu = self._client.target.platform == "tpu"
        options = {name: value for name, value in wanted.items() if on_tpu or not name.startswith(_TPU_OPTIONS)}
        options |= compiler_options(self._client.target)
        dump = _settings.DUMP_DIR.get()
        if dump is None and (stored := self._load(key, device, options)):
            metrics.count("disk_hits")
            return Program(graph, variant, *stored), False

        # With a default device, JAX does not go looking for platforms of its own.
        with jax.default_device(self._client.device(device)):
            metrics.count("traces")
            lowered = lower(graph, variant, self._client.target)
            if dump is not None:
                dump.mkdir(parents=True, exist_ok=True)
                (dump / f"{metrics.snapshot()['traces']:04}-{key[:12]}.mlir").write_text(str(lowered.module))
            executable, working_bytes = None, 0
            if variant.outputs or lowered.checks or any(node.signature.has_effect for node in graph.nodes):
                for observer in observers:
                    observer(graph, variant)
                self._verify(graph, variant, wanted)
                executable = self._client.compile(lowered.module, device, options, lowered.ranks)
                working_bytes = pjrt.working_bytes(executable)
                metrics.count("compiles")
        interface = Interface(lowered.float_dtypes, lowered.checks, lowered.sources, working_bytes, lowered.ranks)
        if self._disk.enabled and (code := self._serialize(executable)) is not None:
            self._disk.store(key, interface.to_bytes(), code)
        return Program(graph, variant, interface, executable), executable is not None

    def _serialize(self, executable: pjrt.Executable | None) -> bytes | None:
        try:
            return self._client.serialize(executable) if executable else b""
        except RuntimeError:  # Not every plugin can, nor every program.
            return None

    def _load(self, key: str, device: int, options: Mapping[str, Any]) -> tuple[Interface, pjrt.Executable] | None:
        if (entry := self._disk.load(key)) is None:
            return None
        text, code = entry
        try:
            interface = Interface.from_bytes(text)
            return interface, self._client.deserialize(code, device, options, interface.ranks) if code else None
        except (RuntimeError, ValueError):
            self._disk.reject(key, "cannot be loaded")
            return None

    def _verify(self, graph: Graph, variant: Variant, options: Mapping[str, Any]) -> None:
        if self._verifier is None:
            return
        try:
            lowered = lower(graph, variant, self._verifier.target)
            self._verifier.compile(lowered.module, options, lowered.ranks)
        except Exception as error:
            raise RefusedByTarget(f"the {self._verifier.target.chip} compiler refuses it: {error}") from error
        metrics.count("verified")
