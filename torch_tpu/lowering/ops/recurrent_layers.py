"""nn.LSTM, nn.GRU and nn.RNN: their layers and directions, each one loop. ATen would unroll them over time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tpu.lowering.ops.composites import is_traced, replace_composite
from torch_tpu.lowering.ops.recurrence import CELLS, RECURRENCE
from torch_tpu.lowering.registry import aten


class _Options(NamedTuple):
    """The arguments that all of ATen's RNN ops have after their weights."""

    has_biases: bool
    layers: int
    dropout: float
    train: bool
    bidirectional: bool

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional


class _Layout(NamedTuple):
    """How the input becomes (steps, batch, features), and how an output gets the input's form again."""

    batch: int
    pad: Callable[[Tensor], Tensor] = lambda x: x
    pack: Callable[[Tensor], Tensor] = lambda x: x
    active: Tensor | None = None


def _autocast(x: Tensor) -> Tensor:
    is_cast = torch.is_autocast_enabled("tpu") and x.is_floating_point() and x.dtype is not torch.float64
    return x.to(torch.get_autocast_dtype("tpu")) if is_cast else x


def _fits(cell: str, x: Tensor, batch: int, state: list[Tensor], weights: list[Tensor], options: _Options) -> bool:
    """Whether the call is as nn.RNNBase makes it."""
    if len(state) != 1 + (cell == "lstm") or any(part.dim() != 3 for part in state) or options.layers < 1:
        return False
    count, width, size = options.layers * options.directions, state[0].shape[2], state[-1].shape[2]
    rows = CELLS[cell].gate_count * size
    shapes: list[tuple[int, ...]] = [(count, batch, part.shape[2]) for part in state]
    for i in range(count):
        shapes += [(rows, x.shape[-1] if i < options.directions else width * options.directions), (rows, width)]
        shapes += [(rows,)] * (2 * options.has_biases) + ([(width, size)] if width != size else [])
    tensors = state + weights
    alike = all(each.dtype is x.dtype and each.device == x.device and each.numel() > 0 for each in (x, *tensors))
    return alike and x.is_floating_point() and [tuple(each.shape) for each in tensors] == shapes


def _layers(cell: str, x: Tensor, layout: _Layout, state: Any, weights: Sequence[Tensor], options: _Options) -> Any:
    x, weights = _autocast(x), [_autocast(weight) for weight in weights]
    state = [_autocast(part) for part in (state if cell == "lstm" else [state])]
    if not _fits(cell, x, layout.batch, state, weights, options):
        return NotImplemented
    lasts: list[list[Tensor]] = []
    x, remaining = layout.pad(x), iter(weights)
    hiddens = state[0].unbind()
    memories = state[1].unbind() if cell == "lstm" else [x.new_empty(layout.batch, 0)] * len(hiddens)
    for layer in range(options.layers):
        if layer and options.dropout and options.train:
            x = layout.pad(torch.dropout(layout.pack(x), options.dropout, True))
        outputs = []
        for reverse in (False, True)[: options.directions]:
            input_weight, weight = next(remaining), next(remaining)
            input_bias, bias = (next(remaining), next(remaining)) if options.has_biases else (None, None)
            projection = next(remaining) if state[0].shape[2] != state[-1].shape[2] else None
            gates, first = F.linear(x, input_weight, input_bias), (hiddens[len(lasts)], memories[len(lasts)])
            output, *last = RECURRENCE(gates, *first, weight, bias, projection, layout.active, cell, reverse)[:3]
            outputs.append(output)
            lasts.append(last[: len(state)])
        x = torch.cat(outputs, -1) if options.bidirectional else outputs[0]
    return layout.pack(x), *map(torch.stack, zip(*lasts, strict=True))


def _padded(cell: str, x: Tensor, state: Any, weights: list[Tensor], *rest: Any) -> Any:
    *options, batch_first = rest
    if x.dim() != 3:
        return NotImplemented
    x = x.transpose(0, 1) if batch_first else x
    results = _layers(cell, x, _Layout(x.shape[1]), state, weights, _Options(*options))
    return (results[0].transpose(0, 1), *results[1:]) if batch_first and results is not NotImplemented else results


def _packed(cell: str, data: Tensor, batch_sizes: Tensor, state: Any, weights: list[Tensor], *options: Any) -> Any:
    """Which steps each sequence has is data on the device, so that no program depends on the lengths."""
    sizes = batch_sizes
    if is_traced(sizes) or not sizes.is_cpu or sizes.dim() != 1 or sizes.dtype is not torch.int64 or data.dim() != 2:
        return NotImplemented
    if not len(sizes) or sizes.sum() != len(data) or sizes[-1] < 1 or (sizes.diff() > 0).any():
        return NotImplemented
    active = torch.arange(int(sizes[0]), device="cpu") < sizes[:, None]
    # A step that a sequence lacks reads the row before it, and its result is dropped.
    rows = (active.flatten().cumsum(0) - 1).to(data.device)
    places = active.flatten().nonzero().flatten().to(data.device)
    layout = _Layout(
        active.shape[1],
        pad=lambda x: x.index_select(0, rows).unflatten(0, active.shape),
        pack=lambda x: x.flatten(0, 1).index_select(0, places),
        active=active[..., None].to(data.device),
    )
    return _layers(cell, data, layout, state, weights, _Options(*options))


for _cell in CELLS:
    replace_composite(getattr(aten, _cell).input, functools.partial(_padded, _cell))
    replace_composite(getattr(aten, _cell).data, functools.partial(_packed, _cell))
