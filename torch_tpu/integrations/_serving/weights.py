"""Changes a model's weights, and takes them off the device and back.

Whole tensors cross between the host and the device, and all slicing is on the host, so nothing compiles.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torch_tpu import device as tpu
from torch_tpu._compat import OpOverload, TorchDispatchMode, pytree
from torch_tpu.integrations._serving.program import forget_captures


class _OnHost(TorchDispatchMode):
    """An engine's loader writes into slices of the weights, and derives some from others. This gives it host copies."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._tensors = {tensor.untyped_storage(): tensor for tensor in tensors}
        self.copies: dict[Tensor, Tensor] = {}

    def __torch_dispatch__(self, op: OpOverload, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.is_view:
            return op(*args, **kwargs or {})
        if op is torch.ops.aten.copy_.default:
            source = self._on_host(args[1]) if isinstance(args[1], Tensor) else args[1]
            self._on_host(args[0], is_overwritten=True).copy_(source)
            return args[0]
        args, kwargs = pytree.tree_map_only(Tensor, self._on_host, (args, kwargs or {}))
        if args and isinstance(args[0], Tensor) and args[0].is_cpu:  # Indexing has put its operands on the device.
            args = args[0], *pytree.tree_map_only(Tensor, Tensor.cpu, args[1:])
        return op(*args, **kwargs)  # Of an op that writes, the dispatcher returns the caller's own tensor.

    def _on_host(self, part: Tensor, is_overwritten: bool = False) -> Tensor:
        if part.is_cpu or (whole := self._tensors.get(part.untyped_storage())) is None:
            return part
        if whole not in self.copies:
            is_replaced = is_overwritten and part.nbytes == whole.nbytes
            self.copies[whole] = torch.empty_like(whole, device="cpu") if is_replaced else whole.cpu()
        storage = self.copies[whole].untyped_storage()
        return part.new_empty(0, device="cpu").set_(storage, part.storage_offset(), part.shape, part.stride())


class Weights:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        tensors = itertools.chain(model.parameters(), model.buffers())
        self._tensors = list({x.untyped_storage(): x.data for x in tensors if not x.is_cpu and x.numel()}.values())
        self._parameters = {x.untyped_storage() for x in model.parameters()}
        self._away: dict[Tensor, Tensor | None] = {}

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Around a call of the model's `load_weights`. If that raises, no weight has changed."""
        if self._away:
            raise RuntimeError("The weights are not on the device. Wake the engine before updating them.")
        with torch.no_grad(), _OnHost(self._tensors) as host:
            yield
        for tensor, values in host.copies.items():
            tensor.copy_(values)
        tpu.synchronize()

    def release(self, keeps_parameters: bool) -> None:
        """Frees the device's memory. Parameters that are not kept come back as zeros, for an update to fill."""
        if self._away:
            return
        self._away = {
            x: x.cpu() if keeps_parameters or x.untyped_storage() not in self._parameters else None
            for x in self._tensors
        }
        forget_captures(self._model)
        for tensor in self._tensors:
            tensor.untyped_storage().resize_(0)
        tpu.synchronize()

    def restore(self) -> None:
        while self._away:
            tensor, values = self._away.popitem()
            tensor.untyped_storage().resize_(tensor.nbytes)
            tensor.copy_(torch.zeros_like(tensor, device="cpu") if values is None else values)
        tpu.synchronize()
