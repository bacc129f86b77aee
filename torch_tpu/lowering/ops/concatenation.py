"""`cat`, and so `stack` and the gradients of `unbind` and `split`.

XLA's time to compile one concatenation grows with the square of its operands, or faster. So a long list is shortened
where its tensors are views of one storage, and what is left is joined in groups.
"""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_tpu._compat import suggest_memory_format
from torch_tpu.lowering.dtypes import convert
from torch_tpu.lowering.ops.templates import like_input
from torch_tpu.lowering.registry import Template, aten, define, kernel, rule

_SHORT_LIST = 32
_FUSED_GROUP = 8  # XLA fuses these with the ops that make them, which is what costs the most.
_STORED_GROUP = 64
_LONG_LIST = 1024  # The loop that made more tensors than this has usually been cut and run, so they are stored.

_JOIN_IN_GROUPS = define("join_in_groups(Tensor[] tensors, int dim, int size) -> Tensor")


def _parts(tensors: Sequence[Array], out: Template) -> list[Array]:
    # An empty vector may stand among tensors of any rank.
    return [convert(x, out.dtype) for x in tensors if x.size]


@rule(aten.cat, when=lambda tensors, dim: len(tensors) <= _SHORT_LIST)
def cat(tensors: Sequence[Array], dim: int, *, out: Template) -> Array:
    return jnp.concatenate(_parts(tensors, out), dim)


@rule(_JOIN_IN_GROUPS, meta=lambda tensors, dim, _: torch.cat([like_input(x) for x in tensors], dim))
def join_in_groups(tensors: Sequence[Array], dim: int, size: int, *, out: Template) -> Array:
    parts = _parts(tensors, out)
    while len(parts) > 1:
        groups = (parts[start : start + size] for start in range(0, len(parts), size))
        parts = [lax.optimization_barrier(lax.concatenate(group, dim % out.ndim)) for group in groups]
        size = _STORED_GROUP
    return parts[0]


def _runs(tensors: Sequence[torch.Tensor]) -> Iterator[tuple[list[torch.Tensor], int]]:
    """Splits the list into runs of views that differ only by an even step through their storage, each with its step."""
    run: list[torch.Tensor] = []
    step, shared = 0, None
    for x in tensors:
        layout = x.untyped_storage(), x.dtype, x.shape, x.stride(), x.is_conj(), x.is_neg()
        gap = int(x.storage_offset() - run[-1].storage_offset()) if run else 0
        if run and (layout != shared or (len(run) > 1 and gap != step)):
            yield run, step
            run = []
        run.append(x)
        step, shared = gap, layout
    yield run, step


@kernel(aten.cat)
def cat_many(tensors: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
    parts = []
    for run, step in _runs(tensors):
        x = run[0 if step >= 0 else -1]
        is_plain = len(run) > _FUSED_GROUP and x.numel() and suggest_memory_format(x) is torch.contiguous_format
        if not is_plain or not -x.dim() <= dim < x.dim():
            parts += run
            continue
        at, strides = dim % x.dim(), x.stride()
        stacked = x.as_strided((*x.shape[:at], len(run), *x.shape[at:]), (*strides[:at], abs(step), *strides[at:]))
        parts.append((stacked if step >= 0 else stacked.flip(at)).flatten(at, at + 1).contiguous())
    if len(parts) <= _SHORT_LIST:
        return aten.cat(parts, dim)
    are_stored = len(parts) > _LONG_LIST and all(x.nbytes == x.untyped_storage().nbytes() for x in parts)
    return _JOIN_IN_GROUPS(parts, dim, _STORED_GROUP if are_stored else _FUSED_GROUP)
