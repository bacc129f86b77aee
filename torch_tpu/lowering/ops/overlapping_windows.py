"""Reductions over views whose elements overlap, as those of `unfold` do, and the gradient of `unfold`.

A rule gets its tensors as dense arrays, which for such a view can be thousands of times its storage. So each reduction
has a second op, which takes the storage and the strides, and gives the first op's rule a block of windows at a time.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_tpu._compat import OpOverload, op_schema
from torch_tpu.lowering import strided
from torch_tpu.lowering.dtypes import convert, opmath, widen
from torch_tpu.lowering.ir import View
from torch_tpu.lowering.ops import moments, sorting  # noqa: F401  (They register some of the rules below.)
from torch_tpu.lowering.ops.arguments import require
from torch_tpu.lowering.ops.blocks import BLOCK_ELEMENTS, map_in_blocks
from torch_tpu.lowering.ops.indexing import position_dtype
from torch_tpu.lowering.ops.reduction import axes_of
from torch_tpu.lowering.ops.templates import empty
from torch_tpu.lowering.registry import RULES, Template, aten, define, kernel, rule

Ints = Sequence[int]

# Applying one of these to its own partial results gives the whole result.
_REPEATABLE = (
    *(aten.sum.dim_IntList, aten.mean.dim, aten.prod.default, aten.prod.dim_int, aten.linalg_vector_norm.default),
    *(aten.amax.default, aten.amin.default, aten.max.default, aten.min.default),
    *(aten.all.default, aten.all.dim, aten.any.default, aten.any.dim),
)
_OTHERS = (
    *(aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim, aten.aminmax.default, aten.nansum.default),
    *(aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.std_mean.correction),
    *(aten.median.dim, aten.nanmedian.dim, aten.kthvalue.default, aten.mode.default),
)
_MAX_UNROLLED = 8


def _span(x: torch.Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))


def _is_cheap_to_read(x: torch.Tensor, *_: Any, **__: Any) -> bool:
    """An expanded dimension does not count: it is read as a broadcast."""
    count = math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)
    return not x.numel() or count <= max(BLOCK_ELEMENTS, 2 * _span(x))


def _reduce(
    op: OpOverload, span: Array, element: torch.dtype, sizes: Ints, strides: Ints, *rest: Any, out: Any, **keywords: Any
) -> Any:
    def apply(x: Array, out: Any) -> Any:
        return RULES[op].function(x, *rest, **keywords, **({"out": out} if RULES[op].takes("out") else {}))

    def over(axes: Ints, out: Any) -> Any:
        """The results of reducing these axes, each as a vector."""
        window = tuple(size if axis in axes else 1 for axis, size in enumerate(sizes))
        view = View(element, window, tuple(strides), False, False, element, span.shape, ())
        others = [1 if axis in axes else size for axis, size in enumerate(sizes)]
        starts = sum(lax.broadcasted_iota(position_dtype(span.size), others, d) * s for d, s in enumerate(strides))

        def of_window(start: Array) -> Any:
            return apply(strided.from_memory_order(strided.read(span, view, start), view), out)

        return map_in_blocks(of_window, jnp.ravel(starts), math.prod(window))

    named = dict(zip((argument.name for argument in op_schema(op).arguments[1:]), rest, strict=False)) | keywords
    axes = axes_of(Template(sizes, span.dtype), named.get("dim"))
    is_too_large = len(axes) > 1 and math.prod(sizes[axis] for axis in axes) > BLOCK_ELEMENTS
    if is_too_large and op in _REPEATABLE and named.get("ord") != 0:
        longest = max(axes, key=sizes.__getitem__)
        # An explicit dtype rounds the elements. The partial results are not rounded to it.
        span = span if op is aten.linalg_vector_norm.default else convert(span, out.dtype)
        wide = opmath(out.dtype)
        partial = over([longest], Template((), wide))
        return apply(partial.reshape(*sizes[:longest], 1, *sizes[longest + 1 :]), Template(out.shape, wide))
    results = over(axes, jax.tree.map(lambda like: Template((), like.dtype), out))
    shape = jax.tree.leaves(out)[0].shape
    return jax.tree.map(lambda x: x.reshape(shape), results)


def _serve_in_blocks(op: OpOverload) -> None:
    schema = str(op_schema(op)).partition("(Tensor self")[2]
    name = f"{op.__name__.replace('.', '_')}_of_windows"
    of_windows = define(f"{name}(Tensor span, ScalarType element, int[] sizes, int[] strides{schema}")

    def meta(span: torch.Tensor, element: torch.dtype, sizes: Ints, _: Ints, *rest: Any, **keywords: Any) -> Any:
        x, dense = empty(sizes, element), RULES[op]
        if dense.check:
            dense.check(x, *rest, **keywords)
        return (dense.meta or op)(x, *rest, **keywords)

    def call(x: torch.Tensor, *rest: Any, **keywords: Any) -> Any:
        return of_windows(x.as_strided([_span(x)], [1]), x.dtype, x.shape, x.stride(), *rest, **keywords)

    rule(of_windows, meta=meta)(functools.partial(_reduce, op))
    kernel(op)(call)
    RULES[op] = dataclasses.replace(RULES[op], when=_is_cheap_to_read)


for _op in _REPEATABLE + _OTHERS:
    _serve_in_blocks(_op)


_OVERLAP_ADD = define("overlap_add(Tensor windows, int[] shape, int dim, int size, int step) -> Tensor")


@rule(_OVERLAP_ADD, meta=lambda windows, shape, *_: empty(shape, windows.dtype))
def overlap_add(windows: Array, shape: Ints, dim: int, size: int, step: int) -> Array:
    """Adds each window to the place that it came from. An axis of `windows` that has one element is broadcast."""
    # Windows are cut into pieces of one step. Piece j of window i is then added to step i + j of the result.
    count, pieces = (shape[dim] - size) // step + 1, -(-size // step)
    others = (*shape[:dim], *shape[dim + 1 :])
    step = min(step, shape[dim])
    windows = jnp.moveaxis(widen(windows), dim, -2)
    if windows.shape[-1] == 1:
        windows = windows[..., None]
    else:
        windows = jnp.pad(windows, [(0, 0)] * (windows.ndim - 1) + [(0, pieces * step - size)])
        windows = windows.reshape(*windows.shape[:-1], pieces, step)
    is_inside = (jnp.arange(pieces * step) < size).reshape(1, pieces, step)
    if count < pieces:  # The sum is the same with the two exchanged, and the loop is shorter.
        windows, is_inside, count, pieces = windows.swapaxes(-3, -2), is_inside.swapaxes(0, 1), pieces, count

    def add_piece(j: Array, total: Array) -> Array:
        piece, inside = (jnp.take(x, j, -2, mode="clip") for x in (windows, is_inside))
        part = lax.dynamic_slice_in_dim(total, j, count, -2) + jnp.where(inside, piece, jnp.zeros_like(piece))
        return lax.dynamic_update_slice_in_dim(total, part, j, -2)

    total = jnp.zeros((*others, count + pieces, step), windows.dtype)
    total = lax.fori_loop(0, pieces, add_piece, total, unroll=pieces <= _MAX_UNROLLED)
    return jnp.moveaxis(total.reshape(*others, -1)[..., : shape[dim]], -1, dim)


@kernel(aten.unfold_backward)
def unfold_backward(grad: torch.Tensor, shape: Ints, dim: int, size: int, step: int) -> torch.Tensor:
    require(step > 0, f"step is {step} but must be > 0")
    expected = empty(shape, grad.dtype).unfold(dim, size, step).shape
    require(grad.shape == expected, f"Expected a gradient of shape {list(expected)}, but got {list(grad.shape)}")
    if not grad.numel():
        return grad.new_zeros(shape)
    if not shape:
        return grad.reshape(()).clone()
    # The gradient of a sum is an expanded view, which is kept small until the loop reads it.
    distinct = [size if stride else 1 for size, stride in zip(grad.shape, grad.stride(), strict=True)]
    return _OVERLAP_ADD(grad.as_strided(distinct, grad.stride()), shape, dim % len(shape), size, step)
