"""Matrix products."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_tpu.lowering.context import on_tpu
from torch_tpu.lowering.dtypes import convert, opmath, widen
from torch_tpu.lowering.registry import Scalar, aten, rule


def check_same_dtype(*arguments: Any, **_: Any) -> None:
    dtypes = [argument.dtype for argument in arguments if isinstance(argument, torch.Tensor)]
    if len(set(dtypes)) > 1:
        raise RuntimeError(f"expected all operands to have the same dtype, but got: {' != '.join(map(str, dtypes))}")


def passes(x: Array, precision: lax.Precision) -> lax.Precision:
    """The precision setting is for float32. One pass is exact for bfloat16, and other dtypes get all that there is."""
    if x.dtype == jnp.bfloat16:
        return lax.Precision.DEFAULT
    return precision if x.dtype == jnp.float32 else lax.Precision.HIGHEST


def matmul(a: Array, b: Array, precision: lax.Precision) -> Array:
    """Accumulates as PyTorch does, so narrow floats give float32."""
    if on_tpu() and a.dtype in (jnp.int64, jnp.uint64):  # The TPU compiler has no 64-bit integer dot.
        if b.ndim == 1:
            return (a * b).sum(-1)
        return (a[..., None] * b[..., None, :, :]).sum(-2)
    return jnp.matmul(a, b, precision=passes(a, precision), preferred_element_type=opmath(a.dtype))


@rule(aten.mm.default, aten.bmm.default, aten.mv, aten.dot, check=check_same_dtype)
def product(a: Array, b: Array, *, precision: lax.Precision) -> Array:
    return matmul(a, b, precision)


@rule(aten.addmm.default, aten.baddbmm.default, aten.addmv, check=check_same_dtype)
def addmm(bias: Array, a: Array, b: Array, *, beta: Scalar, alpha: Scalar, precision: lax.Precision) -> Array:
    result = matmul(a, b, precision)
    beta, alpha = convert(beta, result.dtype), convert(alpha, result.dtype)
    # PyTorch ignores the bias when beta is 0, even where it holds NaN.
    return alpha * result + jnp.where(beta == 0, 0, beta * widen(bias))
