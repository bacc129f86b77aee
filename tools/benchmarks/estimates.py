"""What the TPU compiler says of the programs that a block of code would run."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from torch_tpu import _C
from torch_tpu.lowering.module import lower
from torch_tpu.runtime import pjrt
from torch_tpu.runtime.backend import Backend
from torch_tpu.runtime.capture import read_graph
from torch_tpu.runtime.family import Family
from torch_tpu.runtime.faults import Fault
from torch_tpu.runtime.planning.session import settle_unrun

Options = dict[str, Any] | None  # The compiler's.

_NEVER_COMPUTED = Fault(RuntimeError, "This tensor was made while programs were only estimated, and has no value.")


class Estimate(NamedTuple):
    cycles: int  # The sum of the compiler's estimates for the program's fusions.
    peak_bytes: int
    temporary_bytes: int
    text: str  # The optimised HLO.

    @classmethod
    def of(cls, executable: pjrt.Executable) -> "Estimate":
        text = "\n".join(module.to_string() for module in executable.hlo_modules())
        cycles = sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', text)))
        return cls(
            cycles, pjrt.working_bytes(executable), executable.get_compiled_memory_stats().temp_size_in_bytes, text
        )


class Estimates:
    """The graphs that have been cut. Each is compiled when it is asked for."""

    def __init__(self, backend: Backend, chip: str, options: Options) -> None:
        self._backend, self._chip, self._options = backend, chip, options
        self.graphs: list[Any] = []

    @functools.cached_property
    def _compiler(self) -> pjrt.TpuCompiler:
        """Made on first use, so that a caller who reads only `graphs` needs no libtpu."""
        return pjrt.TpuCompiler(self._chip)

    def __len__(self) -> int:
        return len(self.graphs)

    def __getitem__(self, index: int) -> Estimate:
        graph, variant, device = self.graphs[index]
        with jax.default_device(self._backend.client.device(device)):
            module = lower(graph, variant, self._compiler.target).module
            return Estimate.of(self._compiler.compile(module, self._options or {}))

    def add(self, graph: _C.Graph) -> None:
        traced = read_graph(graph)
        variant = Family(traced).choose_variant(graph)
        self.graphs.append((traced, variant, graph.device))
        settle_unrun(graph, variant.outputs, [_NEVER_COMPUTED] * len(variant.outputs))


@contextlib.contextmanager
def estimating(backend: Backend, chip: str, options: Options = None) -> Iterator[Estimates]:
    """Runs nothing inside the block. Tensors that are written in it have no values afterwards."""
    _C.synchronize(_C.current_device())
    estimates, run = Estimates(backend, chip, options), backend.run
    backend.run = estimates.add
    try:
        yield estimates
    finally:
        _C.flush(_C.current_device())
        backend.run = run
