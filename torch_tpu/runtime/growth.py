"""Splits a graph that keeps coming back with new shapes, such as a decoder's with a growing KV cache."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from torch_tpu._lru import Lru
from torch_tpu.lowering.ir import Signature

_MIN_NODES = 64  # A smaller graph compiles about as fast as its parts would.
_MAX_CHANGING_SHARE = 0.4
_MIN_STEADY_RUN = 12  # A shorter run of unchanged nodes is not worth a launch of its own.
_LARGE_BYTES = 1 << 20
_VISITS_TO_COMPILE_WHOLE = 3


@dataclasses.dataclass
class _History:
    digests: list[bytes]
    changing: np.ndarray
    changes: int = 0
    recent: collections.deque[bytes] = dataclasses.field(default_factory=lambda: collections.deque(maxlen=8))


def _edges(changing: np.ndarray, signatures: Sequence[Signature]) -> list[int]:
    """The ends of the steady runs that are worth a launch: those that layers share, and those on large tensors."""
    bounds = [-1, *np.flatnonzero(changing).tolist(), len(changing)]
    runs = [range(a + 1, b) for a, b in itertools.pairwise(bounds) if b - a > _MIN_STEADY_RUN]
    contents = [tuple(signatures[i].digest for i in run) for run in runs]
    repeats = collections.Counter(contents)

    def is_large(run: range) -> bool:
        sizes = (view.storage_nbytes for i in run for view in signatures[i].operands)
        return len(run) >= _MIN_NODES or any(size >= _LARGE_BYTES for size in sizes)

    kept = [run for run, content in zip(runs, contents, strict=True) if repeats[content] > 1 or is_large(run)]
    return [edge for run in kept for edge in (run.start, run.stop) if 0 < edge < len(changing)]


class Growth:
    def __init__(self) -> None:
        self._histories: Lru[bytes, _History] = Lru(256)

    def splits(self, structure: bytes, shapes: bytes, signatures: Sequence[Signature]) -> list[int]:
        """Where the parts of a graph with no program start, or nothing if it should be compiled whole.

        The parts whose shapes stay are then compiled once, and those that change are shared by all the layers.
        """
        if len(signatures) < _MIN_NODES:
            return []
        digests = [signature.digest for signature in signatures]
        history = self._histories.get_or_make(structure, lambda: _History(digests, np.zeros(len(digests), bool)))
        changed = np.array([old != new for old, new in zip(history.digests, digests, strict=True)])
        history.digests = digests
        history.recent.append(shapes)
        if (changed | history.changing).mean() > _MAX_CHANGING_SHARE:
            return []
        history.changing |= changed
        history.changes += bool(changed.any())
        if history.changes < 2 or history.recent.count(shapes) >= _VISITS_TO_COMPILE_WHOLE:
            return []

        return _edges(history.changing, signatures)
