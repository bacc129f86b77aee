"""Says what changed between a graph that is compiled and those before it, and warns of a loop that keeps compiling."""

import collections
import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch_tpu import _C
from torch_tpu._lru import Lru
from torch_tpu.lowering.ir import Signature
from torch_tpu.runtime import events

_RECOMPILES_TO_WARN = 12
_FUSED = 0

_PAD = (
    "Keep shapes the same from step to step: pad inputs to a few sizes, such as multiples of 64, and generate with a "
    'static KV cache (cache_implementation="static").'
)
_HOLD_STILL = "Pass a value that changes as a tensor, or keep it the same from step to step."
_SAME_OPS = "Run the same ops at each step, or call torch.tpu.synchronize() around the part that varies."


class Difference(NamedTuple):
    reason: str
    cure: str
    op: Signature | None = None  # The first whose shapes or constants are new.


listeners: list[Callable[[events.Site, Difference], None]] = []  # Told of each recompile, and where it was cut.


def _difference(old: Sequence[Signature], new: Sequence[Signature]) -> Difference | None:
    for i, (before, now) in enumerate(zip(old, new, strict=False)):
        if before.name != now.name or len(before.operands) != len(now.operands):
            return Difference(f"op {i + 1} was {before}, and is now {now}", _SAME_OPS)
        if before.digest == now.digest:
            continue
        if str(before) != str(now):
            return Difference(f"{before} became {now}", _PAD, now)
        if (was := ", ".join(map(str, before.results))) != (result := ", ".join(map(str, now.results))):
            return Difference(f"the result of {now} was {was}, and is now {result}", _PAD, now)
        if before.static != now.static:
            return Difference(f"a constant argument of {now} changed", _HOLD_STILL, now)
        return Difference(f"the strides or the storage of an input of {now} changed", _PAD, now)
    if len(old) != len(new):
        return Difference(f"the graph had {len(old)} ops, and now has {len(new)}", _SAME_OPS)
    return None


@dataclasses.dataclass
class _Line:
    signatures: Sequence[Signature] = ()
    recompiles: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    warned: bool = False


class Recompiles:
    def __init__(self) -> None:
        self._by_structure: Lru[bytes, Sequence[Signature]] = Lru(256)
        self._by_site: Lru[events.Site, _Line] = Lru(256)
        self._warned: set[str] = set()

    def note(self, structure: bytes, signatures: Sequence[Signature], change: str) -> None:
        """`change` is the reason if these very shapes were compiled before."""
        site = events.current_site()
        line = self._by_site.get_or_make(site, _Line)
        fused = _C.eager_mode() == _FUSED
        earlier = self._by_structure.get(structure) or (line.signatures if fused else None)
        line.signatures = self._by_structure.put(structure, signatures)
        difference = (
            Difference(change, _HOLD_STILL) if change else _difference(earlier, signatures) if earlier else None
        )
        if difference is None:
            size = f"{len(signatures)} ops, ending in " if len(signatures) > 1 else ""
            events.record("compile", site, f"{size}{signatures[-1]}")
            return
        reason, cure, _ = difference
        for listener in listeners:
            listener(site, difference)
        events.record("recompile", site, f"{len(signatures)} ops; {reason}")
        line.recompiles[cure] += 1
        if fused and line.recompiles[cure] == _RECOMPILES_TO_WARN and cure not in self._warned and not line.warned:
            line.warned = True
            self._warned.add(cure)
            message = f"The tpu device keeps compiling at {site}: {reason}. {cure} torch.tpu.explain() lists each one."
            warnings.warn_explicit(message, UserWarning, site.file, site.line)
