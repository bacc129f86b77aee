"""Making complex numbers, and taking them apart. `real`, `imag` and `conj` are views."""

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_tpu.lowering.dtypes import convert, is_complex, opmath
from torch_tpu.lowering.registry import Template, aten, rule


def _pair_meta(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.dtype is not b.dtype or a.dtype not in (torch.float16, torch.float32, torch.float64):
        raise NotImplementedError(
            f"Expected both inputs to be Half, Float or Double tensors, but got {a.dtype} and {b.dtype}"
        )
    return torch.empty(torch.broadcast_shapes(a.shape, b.shape), dtype=a.dtype.to_complex(), device="meta")


@rule(aten.complex, meta=_pair_meta)
def from_parts(real: Array, imaginary: Array) -> Array:
    return lax.complex(*jnp.broadcast_arrays(real, imaginary))


@rule(aten.polar, meta=_pair_meta)
def polar(size: Array, angle: Array) -> Array:
    return lax.complex(size * lax.cos(angle), size * lax.sin(angle))


@rule(aten._conj_physical)
def conjugate(x: Array) -> Array:
    return jnp.conj(x)


@rule(aten.angle)
def angle(x: Array, *, out: Template) -> Array:
    if is_complex(x.dtype):
        return lax.atan2(x.imag, x.real)
    x = convert(x, opmath(out.dtype))
    return jnp.where(jnp.isnan(x), x, jnp.where(x < 0, jnp.pi, 0))
