"""Stage 1, specialise: which of a graph's nodes change shape from one visit to the next."""

import dataclasses
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from torch_tpu._lru import Lru
from torch_tpu.lowering.ir import Graph

_MIN_NODES = 64  # A smaller graph compiles about as fast as its parts would.
_MAX_CHANGING_SHARE = 0.4


@dataclasses.dataclass
class _Visits:
    digests: list[bytes]  # Of the last visit's signatures.
    changing: NDArray[np.bool_]
    changes: int = 0


class ShapeHistory:
    def __init__(self) -> None:
        self._visits: Lru[Hashable, _Visits] = Lru(256)

    def changing_nodes(self, structure: Hashable, graph: Graph) -> list[int]:
        """Nothing, unless a small share keeps changing, as in a decoder with a growing KV cache."""
        if len(graph.nodes) < _MIN_NODES:
            return []
        digests = [node.signature.digest for node in graph.nodes]
        visits = self._visits.get_or_make(
            (structure, len(digests)), lambda: _Visits(digests, np.zeros(len(digests), bool))
        )
        changed = np.array([old != new for old, new in zip(visits.digests, digests, strict=True)])
        visits.digests = digests
        if (changed | visits.changing).mean() > _MAX_CHANGING_SHARE:
            return []
        visits.changing |= changed
        visits.changes += bool(changed.any())
        return np.flatnonzero(visits.changing).tolist() if visits.changes >= 2 else []
