"""Finds or makes the program for each graph that is cut, and launches it."""

import warnings
from pathlib import Path

import torch

from torch_tpu import _C
from torch_tpu._lru import Lru
from torch_tpu.lowering.ir import Graph
from torch_tpu.runtime import metrics, pjrt
from torch_tpu.runtime.capture import read_graph
from torch_tpu.runtime.compiler import Compiler, RefusedByTarget
from torch_tpu.runtime.family import Family
from torch_tpu.runtime.faults import Fault
from torch_tpu.runtime.growth import Growth
from torch_tpu.runtime.launcher import Launcher
from torch_tpu.runtime.program import Program
from torch_tpu.runtime.recompiles import Recompiles

_MAX_FAMILIES = 4096
_NODES_BETWEEN_COUNTS = 1000


def _is_short_of_mappings() -> bool:
    """XLA:CPU maps three regions for each kernel that it loads, and aborts when Linux allows no more."""
    return Path("/proc/self/maps").read_bytes().count(b"\n") > int(Path("/proc/sys/vm/max_map_count").read_text()) * 0.6


class Executor:
    def __init__(self, client: pjrt.Client, compiler: Compiler, launcher: Launcher, donates: bool = True) -> None:
        self.launcher = launcher
        self._donates = donates
        self.families: Lru[tuple[bytes, int], Family] = Lru(_MAX_FAMILIES)
        self._client = client
        self._compiler = compiler
        self._growth = Growth()
        self._recompiles = Recompiles()
        self._whole_failed: Fault | None = None  # A graph that was halved, until one of its ops is found to blame.
        self._refused = False
        self._uncounted_nodes = 0

    def run(self, graph: _C.Graph) -> None:
        """Launches the graph, fails it, or asks for it in parts. If it does none of these, it is offered again."""
        family = self.families.get((graph.shapes, graph.device))
        program = family and family.find(graph)
        if program:
            metrics.count("cache_hits")
        else:
            program = self._prepare(graph, family)
        if program and self.launcher.make_room():
            self.launcher.launch(graph, program)

    def wait(self) -> None:
        self.launcher.drain()
        fault, self._whole_failed = self._whole_failed, None
        if fault and self._refused:
            self.launcher.note(fault)
        self.launcher.report()
        if fault:
            warnings.warn(f"{fault.message}\nIt was run in parts, which is slower.", stacklevel=1)

    def _prepare(self, graph: _C.Graph, family: Family | None) -> Program | None:
        signatures = graph.signatures()
        if splits := family.splits if family else self._growth.splits(graph.structure, graph.shapes, signatures):
            graph.split(splits)
            return None
        traced = read_graph(graph)
        self._make_room(len(signatures))
        family = family or self.families.put((graph.shapes, graph.device), Family(traced, self._donates))
        try:
            program, compiled = self._compiler.program(traced, graph.shapes, family.choose_variant(graph), graph.device)
            self._check_fits(program, graph.device)
        except Warning:  # One that the user's filter made into an error.
            raise
        except Exception as error:
            self._blame(graph, traced, family, error)
            return None
        family.add(program)
        if compiled:
            self._recompiles.note(graph.structure, signatures, family.change)
        return program

    def _make_room(self, nodes: int) -> None:
        self._uncounted_nodes += nodes
        if self._uncounted_nodes >= _NODES_BETWEEN_COUNTS and self._client.target.platform != "tpu":
            self._uncounted_nodes = 0
            while len(self.families) > 1 and _is_short_of_mappings():
                self.families.shrink_to(len(self.families) * 3 // 4)

    def _check_fits(self, program: Program, device: int) -> None:
        """Linux grants memory that it does not have, and then kills the process that touches it."""
        needed, capacity = program.interface.working_bytes, self._client.capacity(device)
        if needed > capacity:
            raise torch.OutOfMemoryError(f"it needs {needed:,} bytes of memory, and tpu:{device} has {capacity:,}.")

    def _blame(self, graph: _C.Graph, traced: Graph, family: Family, error: Exception) -> None:
        """Halves a graph that does not compile until one op is left. All that does not depend on that op still runs."""
        count = len(traced.nodes)
        if count == 1:
            self._whole_failed = None
            self.launcher.fail(graph, Fault.of_exception(f"{traced.nodes[0].signature} cannot run on tpu", error))
            return
        self._whole_failed = Fault.of_exception(f"A graph of {count} ops cannot run on tpu as one program", error)
        self._refused = isinstance(error, RefusedByTarget)
        family.splits = [count // 2]
        graph.split(family.splits)
