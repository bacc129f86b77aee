"""The product of each group of rows with a matrix of its own, as in a mixture of experts."""

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_tpu.lowering.context import fail_if
from torch_tpu.lowering.dtypes import opmath
from torch_tpu.lowering.ops.arguments import check_same_dtype
from torch_tpu.lowering.ops.matmul import matmul, passes
from torch_tpu.lowering.registry import aten, rule

_RAGGED_CONTRACTION = lax.RaggedDotDimensionNumbers((([1], [0]), ([], [])), [1], [])


def _meta(
    a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor | None, bias: torch.Tensor | None, dtype: torch.dtype | None
) -> torch.Tensor:
    """PyTorch's meta kernel has the limits of its CUDA kernel: bfloat16 alone, and aligned strides."""
    check_same_dtype(a, b)
    shapes = f"{list(a.shape)} and {list(b.shape)}"
    if a.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise RuntimeError(f"Expected mat_a to be Float32, BFloat16 or Float16 matrix, got {a.dtype}")
    if a.dim() not in (2, 3) or b.dim() not in (2, 3):
        raise RuntimeError(f"mat_a and mat_b have to be 2 or 3d, but got {shapes}")
    if a.shape[-1] != b.shape[-2]:
        raise RuntimeError(f"contraction dimension of mat_a and mat_b must match, but got {shapes}")
    if (ends is None) != (a.dim() == b.dim() == 3):
        raise RuntimeError("Have to provide offsets if there is a 2d matrix, or no offset if both matrices are 3d")
    if ends is not None and (ends.dim() != 1 or ends.dtype != torch.int32):
        raise RuntimeError(f"offs has to be a 1d int32 tensor, but got {ends.dtype} of size {list(ends.shape)}")
    if bias is not None:
        raise RuntimeError("Bias not supported yet")
    if dtype not in (None, a.dtype):
        raise RuntimeError(f"Grouped gemm output dtype must match `mat_a` dtype, but got {dtype} and {a.dtype}")
    groups = [x.shape[0] for x, rank in ((a, 3), (b, 3), (ends, 1)) if x is not None and x.dim() == rank]
    if groups[0] != groups[-1]:
        raise RuntimeError(f"matrix batch sizes have to match, but got {groups[0]} and {groups[1]} groups")
    batch = groups[:1] if a.dim() == b.dim() else []
    return torch.empty((*batch, a.shape[-2], b.shape[-1]), dtype=a.dtype, device="meta")


@rule(aten._grouped_mm, meta=_meta)
def grouped_mm(
    a: Array, b: Array, ends: Array | None, bias: None, out_dtype: torch.dtype | None, *, precision: lax.Precision
) -> Array:
    if ends is None:
        return matmul(a, b, precision)
    if a.size == 0 or b.size == 0 or ends.size == 0:
        return jnp.zeros((), a.dtype)
    # The CPU takes each group as a slice, and a slice stops at the end of its dimension.
    length = b.shape[1] if a.ndim == 3 else a.shape[0] if b.ndim == 3 else a.shape[1]
    sizes = jnp.diff(jnp.minimum(ends, length), prepend=jnp.zeros(1, ends.dtype))
    fail_if(sizes < 0, RuntimeError, "offs holds where each group ends, so it must not be negative or decrease")
    precision, dtype = passes(a, precision), opmath(a.dtype)
    if a.ndim == b.ndim:
        return lax.ragged_dot_general(a, b, sizes, _RAGGED_CONTRACTION, precision, dtype)
    if b.ndim == 3:
        return lax.ragged_dot(a, b, sizes, precision, dtype)
    return lax.ragged_dot(b.T, a.mT, sizes, precision, dtype).T
