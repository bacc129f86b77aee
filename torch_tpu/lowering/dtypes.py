"""PyTorch's dtypes as JAX's, and PyTorch's conversions between them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from torch_tpu._compat.aten import FLOAT8_E4M3FN_SATURATES

_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128 "
    "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
)
_TO_JAX = {getattr(torch, name): jnp.dtype(getattr(jnp, name)) for name in _NAMES.split()}


def to_jax(dtype: torch.dtype) -> np.dtype[Any]:
    if dtype not in _TO_JAX:
        raise TypeError(f"The tpu device has no {dtype}. Convert the tensor to another dtype on the CPU first.")
    return _TO_JAX[dtype]


def is_float(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def is_complex(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)


def is_exact(dtype: DTypeLike) -> bool:
    """Whether it is bool or an integer type."""
    return not jnp.issubdtype(dtype, jnp.inexact)


def opmath(dtype: DTypeLike) -> np.dtype[Any]:
    """The dtype in which PyTorch computes on this one: float32 for the narrower floats."""
    return np.dtype(np.float32) if is_float(dtype) and np.dtype(dtype).itemsize < 4 else np.dtype(dtype)


def widen(x: Array) -> Array:
    return x.astype(opmath(x.dtype))


def convert(value: ArrayLike, dtype: DTypeLike) -> Array:
    """Converts as `Tensor.to` does."""
    x = value if isinstance(value, Array) else jnp.asarray(value)
    if x.dtype != dtype:
        if dtype == jnp.bool_:
            return (x.real != 0) | (x.imag != 0) if is_complex(x.dtype) else x != 0
        if is_complex(x.dtype) and not is_complex(dtype):
            x = x.real
        if is_float(x.dtype) and is_exact(dtype) and np.dtype(dtype).itemsize < 4:
            x = x.astype(jnp.int32)  # The CPU wraps where XLA would saturate.
        elif opmath(dtype) != dtype:
            x = x.astype(jnp.float32)  # The CPU rounds twice, through float32.
        elif dtype == jnp.complex128:  # The TPU compiler has no such conversion, and aborts.
            return lax.complex(x.real.astype(jnp.float64), x.imag.astype(jnp.float64))
        if dtype == jnp.float8_e4m3fn and FLOAT8_E4M3FN_SATURATES:
            x = jnp.clip(x, -448, 448)  # The CPU saturates where XLA gives NaN.
        elif dtype == jnp.float8_e8m0fnu:  # The CPU drops the sign, and gives the least value for 0.
            return jnp.where(x == 0, lax.bitcast_convert_type(jnp.uint8(0), dtype), jnp.abs(x).astype(dtype))
    return lax.convert_element_type(x, dtype)


def reinterpret(x: Array, dtype: DTypeLike) -> Array:
    """The same bytes as another dtype, in any shape. Bytes that do not fill an element are dropped."""
    dtype = np.dtype(dtype)
    if x.dtype == dtype:
        return x
    if is_complex(x.dtype):
        return reinterpret(jnp.stack([x.real, x.imag], -1), dtype)
    if x.dtype == jnp.bool_:
        return reinterpret(x.astype(jnp.uint8), dtype)
    if dtype == jnp.bool_:
        return reinterpret(x, jnp.uint8) != 0
    part = jnp.finfo(dtype).dtype if is_complex(dtype) else x.dtype
    if dtype.itemsize > part.itemsize:
        x = reinterpret(x, part)
        ratio = dtype.itemsize // part.itemsize
        if x.shape[-1:] != (ratio,):
            x = x.reshape(-1)[: x.size // ratio * ratio].reshape(-1, ratio)
    return lax.complex(x[..., 0], x[..., 1]) if is_complex(dtype) else lax.bitcast_convert_type(x, dtype)
