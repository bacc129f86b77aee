"""A compiled graph, and how to call it."""

import dataclasses
import json

import numpy as np

from torch_tpu import _C
from torch_tpu.lowering.context import Check
from torch_tpu.lowering.ir import Graph
from torch_tpu.lowering.module import Variant
from torch_tpu.runtime.pjrt import Executable


@dataclasses.dataclass(frozen=True)
class Interface:
    """What tracing and compiling found out. It is stored with the executable, so that a disk hit needs neither."""

    float_dtypes: list[str]
    checks: list[Check]
    sources: list[int]
    working_bytes: int  # Its arguments, outputs and temporaries together.
    ranks: tuple[int, ...] = ()  # Those that run it together, if it has collectives.

    def to_bytes(self) -> bytes:
        sources = list(map(hex, self.sources))
        return json.dumps([self.float_dtypes, self.checks, sources, self.working_bytes, self.ranks]).encode()

    @classmethod
    def from_bytes(cls, text: bytes) -> "Interface":
        dtypes, checks, sources, working_bytes, ranks = json.loads(text)
        masks = [int(mask, 16) for mask in sources]
        return cls(dtypes, [Check(*check) for check in checks], masks, working_bytes, tuple(ranks))


def byte_mask(indices: tuple[int, ...] | list[int]) -> int:
    """The indices as a graph's `live` and `donatable` read when taken as little-endian integers."""
    return sum(1 << 8 * index for index in indices)


class Program:
    def __init__(self, graph: Graph, variant: Variant, interface: Interface, executable: Executable | None) -> None:
        self.variant = variant
        self.interface = interface
        self.executable = executable  # None if it has nothing to compute or check.
        self.ports = _C.Ports(list(range(len(graph.inputs))), list(variant.outputs))
        self.runtime_ints = np.array(variant.runtime_ints, np.intp)
        self.output_mask = byte_mask(variant.outputs)
        self.donation_mask = byte_mask([source for source, _ in variant.donations])

    def can_run(self, live: int, donatable: int) -> bool:
        return not (live & ~self.output_mask or self.donation_mask & ~donatable)
