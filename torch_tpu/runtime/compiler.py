"""Turns a graph into a program: from the disk cache, or else by lowering and compiling it."""

import contextlib
import dataclasses
import functools
import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch

from torch_tpu import _settings
from torch_tpu._compat.jax import jaxlib_version
from torch_tpu._version import __version__
from torch_tpu.lowering.captured_graph import CapturedGraph
from torch_tpu.lowering.ir import Graph
from torch_tpu.lowering.module import Variant, jax_settings, lower
from torch_tpu.lowering.sharding import Sharding, shard_shape
from torch_tpu.lowering.speed_settings import speed_settings
from torch_tpu.lowering.workarounds import compiler_options
from torch_tpu.runtime import compile_threads, events, metrics, pjrt
from torch_tpu.runtime.async_collectives import compile_overlapping
from torch_tpu.runtime.chip_model.estimate import estimate
from torch_tpu.runtime.chip_model.lowering import lower_for_chip
from torch_tpu.runtime.chip_model.tiles import tiled_bytes
from torch_tpu.runtime.disk_cache import DiskCache
from torch_tpu.runtime.emulated_chip import EmulatedChip, MeteredExecutable
from torch_tpu.runtime.program import Interface, Program
from torch_tpu.runtime.shared_cache import SharedCache

_TPU_OPTIONS = ("xla_tpu_", "xla_jf_", "xla_sc_")
# XLA:CPU starts independent ops together, and so may hold all of a program's results at once. That is faster, while
# they are small.
_MAX_CONCURRENT_BYTES = 512 << 20
_LEAST_MEMORY = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


class Refused(Exception):
    """A graph cannot become a program, for the reason that is this error's cause. No other error loses a value."""


class RefusedByTarget(RuntimeError):
    """The program runs here, but the compiler of TORCH_TPU_VERIFY_TARGET refuses it."""


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """For lowering and compiling. A warning that the user's filter made into an error is not the graph's fault."""
    try:
        yield
    except (Warning, MemoryError, OSError):
        raise
    except Exception as error:
        raise Refused from error


@functools.cache
def _source_digest() -> str:
    """Stands for the version of the lowering, so that editing a rule can never bring back a stale program."""
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _result_bytes(graph: Graph) -> int:
    computes = (node.signature.compute for node in graph.nodes)
    inner = sum(_result_bytes(compute.graph) for compute in computes if isinstance(compute, CapturedGraph))
    return inner + sum(view.storage_nbytes for view in graph.results)


def _require_room(needed: int, capacity: int, where: str) -> None:
    if needed > capacity:
        raise Refused from torch.OutOfMemoryError(f"it needs {needed:,} bytes of memory, and {where} has {capacity:,}.")


def _metered(program: Program, graph: Graph, variant: Variant, chip: EmulatedChip, device: int) -> Program:
    """Its inputs are on the device already, so each launch asks the chip for the rest of its memory."""
    _require_room(pjrt.working_bytes(program.executable), chip.host_capacity(), "the emulator's host")
    shapes = [tuple(view.storage_shape) for view in graph.inputs]
    if variant.placement and chip.target.grid:
        shapes = list(map(functools.partial(shard_shape, chip.target.grid), variant.placement.inputs, shapes))
    inputs = sum(map(tiled_bytes, shapes, (view.storage_dtype.itemsize for view in graph.inputs)))
    reserve = functools.partial(chip.reserve, device, program.interface.working_bytes - inputs)
    return dataclasses.replace(program, executable=MeteredExecutable(program.executable, reserve))


def dump(name: str, module: object) -> None:
    if folder := _settings.DUMP_DIR.get():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.mlir").write_text(str(module))


def options_of(graph: Graph) -> dict[str, Any]:
    return {name: value for node in graph.nodes for name, value in node.signature.options.items()}


class Compiler:
    def __init__(self, client: pjrt.Client) -> None:
        self._client = client
        self._emulated = client if isinstance(client, EmulatedChip) else None
        chip = _settings.VERIFY_TARGET.get()
        self._verifier = pjrt.TpuCompiler(chip) if chip else None
        size = _settings.CACHE_SIZE.get()
        self._disk = SharedCache(DiskCache(_settings.CACHE_DIR.get(), size), _settings.SHARED_CACHE.get(), size)
        self._moves_programs = self._disk.is_shared  # From one rank's chip to another's, until that is seen to fail.
        self._flags = [os.environ.get(name) for name in ("LIBTPU_INIT_ARGS", "XLA_FLAGS")]

    @functools.cached_property
    def _versions(self) -> tuple[object, ...]:
        platforms = self._client.version, self._verifier and self._verifier.version
        return __version__, _source_digest(), torch.__version__, jax.__version__, jaxlib_version, platforms

    def program(self, graph: Graph, digest: bytes, variant: Variant, device: int) -> Program:
        """Call it on one of `compile_threads`. `digest` stands for the graph's signatures and wiring."""
        constants = np.delete(graph.ints, variant.runtime_ints).tobytes()
        client = self._client
        place = client.slice_placement() if self._moves_programs and client.peers else client.placement(device)
        setting = self._versions, self._flags, speed_settings(), _settings.ORDERED_COLLECTIVES.get(), place
        key = hashlib.sha256(repr((setting, digest, variant, constants)).encode()).hexdigest()
        # With a default device, JAX does not go looking for platforms of its own.
        with jax.default_device(self._client.device(device)), self._disk.turn(key):
            program = self._build(key, graph, variant, device)
        # Linux grants memory that it does not have, and then kills the process that touches it.
        where = f"tpu:{device}" + (f", an emulated {self._emulated.chip.name}," if self._emulated else "")
        _require_room(program.interface.working_bytes, self._client.capacity(device), where)
        return self._launchable(program, graph, variant, device) if program.executable else program

    def _launchable(self, program: Program, graph: Graph, variant: Variant, device: int) -> Program:
        program = dataclasses.replace(program, executable=self._client.launchable(program.executable))
        return _metered(program, graph, variant, self._emulated, device) if self._emulated else program

    def _build(self, key: str, graph: Graph, variant: Variant, device: int) -> Program:
        wanted = options_of(graph)
        # The emulator does not know the TPU compiler's options, and a script must run on both.
        on_tpu = self._client.target.platform == "tpu"
        options = {name: value for name, value in wanted.items() if on_tpu or not name.startswith(_TPU_OPTIONS)}
        options |= compiler_options(self._client.target)
        if self._client.target.platform == "cpu" and _result_bytes(graph) > _MAX_CONCURRENT_BYTES:
            options = _LEAST_MEMORY | options
        if _settings.DUMP_DIR.get() is None and (stored := self._load(key, device, options)):
            events.emit(events.LoadedFromDisk())
            return Program(*stored, is_from_disk=True)

        events.emit(events.Traced())
        with refusing():
            lowered = lower(graph, variant, self._client.target)
        name = f"{metrics.snapshot()['traces']:04}-{key[:12]}"
        dump(name, lowered.module)
        executable, sizes = None, (0, 0)
        if variant.outputs or lowered.checks or any(node.signature.has_effect for node in graph.nodes):
            events.emit(events.Compiling(graph, variant))
            with refusing():
                self._verify(graph, variant, wanted)
                on_chip = self._rehearse(name, graph, variant)
                with compile_threads.in_xla(), jax_settings():  # It may call back, to lower a kernel for a shard.
                    compile = functools.partial(self._client.compile, lowered.module, device, ranks=lowered.ranks)
                    executable = compile_overlapping(compile, lowered.module, self._client.target, options)
            sizes = on_chip or pjrt.working_bytes(executable), pjrt.code_bytes(executable, lowered.module)
            events.emit(events.Compiled())
        ranks, shardings = lowered.ranks, tuple[Sharding, ...]()
        if executable and (grid := self._client.target.grid):
            ranks = self._client.hosts if len(self._client.hosts) > 1 else ()
            shardings = pjrt.output_shardings(executable, grid)
        interface = Interface(lowered.float_dtypes, lowered.checks, lowered.check_nodes, *sizes, ranks, shardings)
        if self._disk.enabled and (code := self._serialize(executable, lowered.ranks)) is not None:
            self._disk.store(key, interface.to_bytes(), code)
        if executable and self._client.edits_code(lowered.ranks):
            edited = self._client.serialize(executable, lowered.ranks)
            executable = self._client.deserialize(edited, device, options, lowered.ranks)
        return Program(interface, executable)

    def _serialize(self, executable: pjrt.Executable | None, ranks: tuple[int, ...]) -> bytes | None:
        try:
            return self._client.serialize(executable, ranks) if executable else b""
        except RuntimeError:  # Not every plugin can, nor every program.
            return None

    def _load(self, key: str, device: int, options: Mapping[str, Any]) -> tuple[Interface, pjrt.Executable] | None:
        if (entry := self._disk.load(key)) is None:
            return None
        text, code = entry
        try:
            interface = Interface.from_bytes(text)
            executable = self._client.deserialize(code, device, options, interface.ranks) if code else None
        except (RuntimeError, ValueError):
            self._moves_programs &= self._client.target.platform == "cpu"  # The cause may be that it is another chip's.
            self._disk.reject(key, "cannot be loaded")
            return None
        if executable and self._client.peers and executable.local_devices() != [self._client.device(device)]:
            self._moves_programs = False
            self._disk.reject(key, "stays on the chip that it was compiled for")
            return None
        return interface, executable

    def _rehearse(self, name: str, graph: Graph, variant: Variant) -> int | None:
        """Lowers the program for the emulated chip itself, which checks it. Returns the memory it would need there."""
        if self._emulated is None:
            return None
        chip = self._emulated.chip
        module = lower_for_chip(graph, variant, chip.name, self._client.target.grid).module
        dump(f"{name}.{chip.name}", module)
        return estimate(module, variant.donations, chip).working_bytes

    def _verify(self, graph: Graph, variant: Variant, options: Mapping[str, Any]) -> None:
        if self._verifier is None:
            return
        try:
            lowered = lower(graph, variant, self._verifier.target._replace(grid=(grid := self._client.target.grid)))
            compile = functools.partial(self._verifier.compile, lowered.module, ranks=lowered.ranks, grid=grid)
            compile_overlapping(compile, lowered.module, self._verifier.target, options)
        except Exception as error:
            raise RefusedByTarget(f"the {self._verifier.target.chip} compiler refuses it: {error}") from error
        events.emit(events.Verified())
