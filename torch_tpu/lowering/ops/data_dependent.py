"""Ops whose output size depends on data. Each reads that size back, and nothing else."""

from collections.abc import Sequence

import jax.numpy as jnp
import torch
from jax import Array

from torch_tpu.lowering.registry import aten, kernel, rule


@rule(aten.nonzero_static)
def nonzero_static(x: Array, *, size: int, fill_value: int) -> Array:
    found = (x != 0).reshape(-1)
    dtype = jnp.int32 if x.size < 2**31 else jnp.int64
    places = jnp.where(found, jnp.cumsum(found, dtype=dtype) - 1, size)
    flat = jnp.full(size, -1, dtype).at[places].set(jnp.arange(x.size, dtype=dtype), mode="drop")
    coordinates = jnp.stack(jnp.unravel_index(flat, [max(n, 1) for n in x.shape]), -1).astype(jnp.int64)
    return jnp.where(flat[:, None] < 0, fill_value, coordinates)


@kernel(aten.nonzero)
def nonzero(x: torch.Tensor) -> torch.Tensor:
    return torch.nonzero_static(x, size=int((x != 0).sum()))


@kernel(aten.masked_select)
def masked_select(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if mask.dtype is not torch.bool:
        raise RuntimeError(f"masked_select: expected BoolTensor for mask, but got {mask.dtype}")
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1).index_select(0, mask.reshape(-1).nonzero()[:, 0])


def masks_to_indices(x: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    result: list[torch.Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            result.append(index)
            continue
        if x.shape[len(result) : len(result) + index.dim()] != index.shape:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the indexed tensor "
                f"{list(x.shape)} at index {len(result)}"
            )
        result += index.nonzero().unbind(1)
    return result


@kernel(aten.index.Tensor)
def index_by_mask(x: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> torch.Tensor:
    return aten.index.Tensor(x, masks_to_indices(x, indices))
