"""Descriptions of results, as meta tensors, for a rule's `meta`."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_tpu._compat import suggest_memory_format


def empty(shape: Sequence[int], dtype: torch.dtype, *layouts: torch.Tensor) -> torch.Tensor:
    """A meta tensor, which is channels-last if one of `layouts` is."""
    formats = [suggest_memory_format(x) for x in layouts if x.dim() == len(shape)]
    chosen = next((found for found in formats if found is not torch.contiguous_format), torch.contiguous_format)
    return torch.empty(tuple(shape), dtype=dtype, device="meta", memory_format=chosen)


def like(x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return empty(x.shape, x.dtype, x)


def like_second(grad: torch.Tensor, x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    """The gradient of a backward op's input."""
    return like(x)


def like_input(x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    """Keeps any order of the dimensions, where `like` keeps only channels-last."""
    return torch.empty_like(x, device="meta")


def no_results(*_: Any, **__: Any) -> None:
    return None
