"""The ranks of a group that is made inside `torch.tpu.plan`. Collectives are recorded, and no peer is ever met."""

import itertools
from collections.abc import Sequence

from torch import Tensor

from torch_tpu import _C
from torch_tpu.distributed._transfers import Transfer, Transfers
from torch_tpu.distributed._world import World
from torch_tpu.runtime.peers import Watchdog, order


class _MatchedAtOnce(Transfers):
    def post(self, transfer: Transfer) -> None:
        if transfer.peer < 0:
            transfer.peer = next(i for i, rank in enumerate(transfer.ranks) if rank != self._rank)
        if not self._is_local(transfer):
            with order.lock:
                self._open.append(transfer)
                self._launch(transfer)


def echo(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """A collective of the CPU's tensors, such as pickled objects. Whatever a peer would give is this rank's own."""
    for output, source in zip(outputs, itertools.cycle(inputs)):
        if output is not source and source.numel():
            repeated = source.detach().flatten().repeat(-(-output.numel() // source.numel()))
            output.detach().copy_(repeated[: output.numel()].view(output.shape))


class PlannedWorld(World):
    def __init__(self, rank: int, ranks: Sequence[int], timeout: float) -> None:
        self.rank = rank
        self.ranks = tuple(sorted(ranks))
        self.name = ""
        self.is_open = True
        self.watchdog = Watchdog()
        self.transfers = _MatchedAtOnce(None, self.watchdog, rank, self.ranks)
        self._count = 0
        order.start(timeout, self.transfers.settle, is_planned=True)

    def admit(self, ranks: tuple[int, ...], timeout: float) -> str:
        self._count += 1
        self.name = self.name or str(self._count)
        return str(self._count)

    def barrier(self, ranks: tuple[int, ...], timeout: float) -> None:
        _C.flush(_C.current_device(), _C.CutReason.BEFORE_COLLECTIVE)
