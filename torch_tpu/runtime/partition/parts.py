"""Some of a graph's nodes, as a graph of their own."""

import functools
import hashlib
from collections.abc import Sequence

from torch_tpu.lowering.ir import Graph


class Part:
    """Its digest covers signatures and wiring, so two parts with one digest compute the same function."""

    def __init__(self, whole: Graph, nodes: Sequence[int]) -> None:
        self.nodes = nodes
        self.halved_from: bytes | None = None  # The digest of the part that did not compile, if this is a piece of one.
        # Where its own inputs, results and numbers are in the whole graph.
        self.inputs: list[int] = []
        self.results: list[int] = []
        self.ints: list[int] = []
        self.floats: list[int] = []
        self._whole = whole
        self._members = [whole.nodes[i] for i in nodes]
        self._references: list[int | None] = []
        own: dict[int | None, int | None] = {None: None}
        for node in self._members:
            for reference in node.operands:
                if reference is not None and reference not in own:
                    own[reference] = ~len(self.inputs)
                    self.inputs.append(reference)
                self._references.append(own[reference])
            for result in node.results:
                own[result] = len(self.results)
                self.results.append(result)
            self.ints += range(node.offsets.start, node.random.stop)
            self.floats += node.floats
        self._recomputed = bytes(node.recomputed for node in self._members)
        text = [node.signature.digest for node in self._members] + [repr(self._references).encode(), self._recomputed]
        self.digest = hashlib.blake2b(b"".join(text), digest_size=16).digest()

    @functools.cached_property
    def graph(self) -> Graph:
        signatures = [node.signature for node in self._members]
        ints, floats = self._whole.ints[self.ints], self._whole.floats[self.floats]
        return Graph.from_tape(signatures, self._references, self._recomputed, ints.tobytes(), floats.tobytes())
