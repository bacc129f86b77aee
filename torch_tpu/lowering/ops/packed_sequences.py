"""Packs and pads sequences with one gather. The indices are data, so other lengths with the same sum compile nothing.

ATen's own ops work out the indices, on the host, by packing or padding a tensor of positions.
"""

from typing import Any

import torch
from torch import Tensor

from torch_tpu.lowering.ops.arguments import require
from torch_tpu.lowering.ops.composites import is_traced, replace_composite
from torch_tpu.lowering.registry import Number, aten, kernel


@kernel(aten._pack_padded_sequence.default)
def pack(padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    require(padded.numel(), "Cannot pack empty tensors.")
    require(lengths.is_cpu, f"'lengths' argument should be a 1D CPU int64 tensor, but got one on {lengths.device}")
    positions = torch.arange(padded.shape[:2].numel(), device="cpu").view(padded.shape[:2])
    rows, batch_sizes = aten._pack_padded_sequence(positions, lengths, batch_first)
    return padded.flatten(0, 1).index_select(0, rows.to(padded.device)), batch_sizes


def pad(data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: Number, total_length: int) -> Any:
    if is_traced(batch_sizes) or not batch_sizes.is_cpu or not data.dim():
        return NotImplemented
    rows, lengths = aten._pad_packed_sequence(
        torch.arange(len(data), device="cpu"), batch_sizes, False, -1, total_length
    )
    filler = torch.full((1, *data.shape[1:]), fill, dtype=data.dtype, device=data.device)
    padded = torch.cat([filler, data]).index_select(0, (rows.flatten() + 1).to(data.device)).unflatten(0, rows.shape)
    return padded.transpose(0, 1) if batch_first else padded, lengths


def pack_backward(grad: Tensor, shape: list[int], batch_sizes: Tensor, batch_first: bool) -> Any:
    padded = pad(grad, batch_sizes, batch_first, 0, shape[batch_first])
    return padded if padded is NotImplemented else padded[0]


replace_composite(aten._pad_packed_sequence.default, pad)
replace_composite(aten._pack_padded_sequence_backward.default, pack_backward)
