"""The fast paths that nn.MultiheadAttention and nn.TransformerEncoder take for inference."""

from typing import Any

import torch
import torch.nn.functional as F

from torch_tpu._compat.dispatcher import hidden_from_dynamo
from torch_tpu.lowering.ops.arguments import require
from torch_tpu.lowering.registry import aten, decomposition, kernel

Tensor = torch.Tensor
_KEY_PADDING = 1  # The mask type whose shape is (batch, keys).


@decomposition(aten._native_multi_head_attention)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average_weights: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor | None]:
    shapes = [list(x.shape) for x in (query, key, value)]
    require(query.dim() == 3 and shapes[1:] == shapes[:2], f"expected 3-D query, key and value of one shape: {shapes}")
    q, k, v = (
        F.linear(*parts).unflatten(-1, (heads, width // heads)).transpose(1, 2)
        for parts in zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    )
    if mask is not None:
        # As on the CPU, a mask of floats hides whatever it does not give 0.
        mask = (mask[:, None, None] if mask_type == _KEY_PADDING and mask.dim() == 2 else mask) == 0
    weights = None
    if need_weights:
        scores = q * q.shape[-1] ** -0.5 @ k.mT
        weights = (scores if mask is None else scores.where(mask, -torch.inf)).softmax(-1)
        mixed, weights = weights @ v, weights.mean(1) if average_weights else weights
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, mask)
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


@decomposition(aten._transformer_encoder_layer_fwd)
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (use_gelu, norm_first, eps), norms, linears = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = rest[15:]

    def attend(x: Tensor) -> Tensor:
        return aten._native_multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, *linears[:2])
        return F.linear(F.gelu(hidden) if use_gelu else F.relu(hidden), *linears[2:])

    for block, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), [width], weight, bias, eps)
    return x


# Given a padding mask, nn.TransformerEncoder passes a nested tensor from layer to layer. Ours views the padded batch
# instead of packing it, so that the shapes, and with them the programs, do not depend on the lengths.


@kernel(aten._nested_tensor_from_mask_left_aligned)
def is_left_aligned(x: Tensor, mask: Tensor) -> bool:
    fits = x.dim() == 3 and mask.dtype is torch.bool and mask.shape == x.shape[:2]
    require(fits, f"Expected a bool mask of shape {list(x.shape[:2])}, but got {mask.dtype} of {list(mask.shape)}")
    return not (mask[:, 1:] & ~mask[:, :-1]).any().item()


def _as_on(key: str, op: Any, *arguments: Tensor) -> Tensor:
    """Borrows a kernel that touches only sizes and offsets, but is registered for the CPU alone."""
    return op.default.redispatch(torch.DispatchKeySet(getattr(torch.DispatchKey, key)), *arguments)


def _nest(padded: Tensor, lengths: Tensor) -> Tensor:
    batch, length, width = padded.shape
    sizes = torch.stack([lengths, torch.full_like(lengths, width)], 1)
    layout = sizes, torch.tensor([[width, 1]] * batch, device="cpu"), torch.arange(batch, device="cpu") * length * width
    return _as_on("CPU", aten._nested_view_from_buffer, padded.reshape(-1).clone(), *layout)


def _unnest(nested: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The padded batch, the lengths on the host, and a mask that is true for the padding."""
    sizes = _as_on("NestedTensorCPU", aten._nested_tensor_size, nested)
    flat = torch.empty(0, dtype=nested.dtype, device=nested.device).set_(nested.untyped_storage())
    starts = torch.arange(len(sizes), device="cpu") * (len(flat) // len(sizes))
    is_ours = nested.dim() == 3 and _as_on("NestedTensorCPU", aten._nested_tensor_storage_offsets, nested).equal(starts)
    require(is_ours, "The tpu device has no nested tensors, except inside nn.TransformerEncoder.", NotImplementedError)
    padded, lengths = flat.view(len(sizes), -1, int(sizes[0, 1])), sizes[:, 0]
    return padded, lengths, (torch.arange(padded.shape[1], device="cpu") >= lengths[:, None]).to(nested.device)


@kernel(aten._nested_tensor_from_mask)
def nest_by_mask(x: Tensor, mask: Tensor, check: bool) -> Tensor:
    require(not check or is_left_aligned(x, mask), "Mask must be left-aligned without gaps")
    return _nest(x, mask.cpu().cumprod(1).sum(1))


@hidden_from_dynamo
def nested_encoder_layer(nested: Tensor, *rest: Any) -> Tensor:
    padded, lengths, is_padding = _unnest(nested)
    padded = padded.masked_fill(is_padding[..., None], 0)
    return _nest(aten._transformer_encoder_layer_fwd(padded, *rest[:17], is_padding, _KEY_PADDING), lengths)


@hidden_from_dynamo
def nested_to_padded(nested: Tensor, fill: float, size: list[int] | None = None) -> Tensor:
    padded, lengths, is_padding = _unnest(nested)
    least = [len(padded), int(lengths.max()), padded.shape[2]]
    size = size or least
    require(all(a >= b for a, b in zip(size, least, strict=True)), f"output_size {size} is less than {least}")
    padding = [edge for axis in (2, 1, 0) for edge in (0, size[axis] - padded.shape[axis])]
    return F.pad(padded.masked_fill(is_padding[..., None], fill), padding, value=fill)


_nested = torch.library.Library("aten", "IMPL", "NestedTensorPrivateUse1")
_nested.impl("_transformer_encoder_layer_fwd", nested_encoder_layer)
_nested.impl("to_padded_tensor", nested_to_padded)
