"""A function of a model as one program, whose Python runs only once for each shape."""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from torch_tpu import _C
from torch_tpu._compat import reparametrize_module
from torch_tpu.runtime.call_specs import Call
from torch_tpu.runtime.capture import NotCapturable, capture
from torch_tpu.runtime.peers import order
from torch_tpu.runtime.subgraph import Subgraph, Traced


class Program(Subgraph):
    """`function` may read the model's parameters and buffers, and read and write its own arguments."""

    name = "serving step"

    def __init__(self, model: nn.Module, function: Callable[..., Sequence[Tensor]], communicates: bool) -> None:
        super().__init__()
        self._model = model
        self._function = function
        self._communicates = communicates

        self._weights = dict(model.named_parameters()) | dict(model.named_buffers())

    @torch.no_grad()
    def __call__(self, *arguments: Tensor) -> list[Tensor]:
        """Launches the program, and does not wait for it."""
        operands, device = [*self._weights.values(), *arguments], arguments[0].device.index
        with order.turn(device) if self._communicates else contextlib.nullcontext() as token:
            recorded = self.record(operands if token is None else [*operands, token])
        assert recorded is not None  # `trace` raises otherwise.
        if token is None:
            _C.flush(device, _C.CutReason.SERVING_STEP)
        return recorded[0]

    def trace(self, call: Call, numbers: Sequence[int]) -> Traced:
        results: list[Tensor] = []

        def run(placeholders: list[Tensor]) -> list[Tensor]:
            weights = dict(zip(self._weights, placeholders, strict=False))
            token = order.lend(placeholders.pop()) if self._communicates else contextlib.nullcontext()
            with token, reparametrize_module(self._model, weights, tie_weights=True):
                results.extend(x.contiguous() for x in self._function(*placeholders[len(weights) :]))
            return results

        try:
            body, written = capture(run, call.tensors, call.native.device)
        except NotCapturable as obstacle:
            raise NotImplementedError(
                f"{type(self._model).__name__} cannot be served on tpu: its step is not one program, "
                f"because of {obstacle}."
            ) from obstacle
        return Traced(body, body.digest, results, body.draws, body.has_effect, written=written)
