"""The three transforms of which torch.fft, stft and istft are made."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_tpu.lowering.registry import aten, rule


def _transform(x: Array, dims: Sequence[int], forward: bool) -> Array:
    """Unscaled, in either direction."""
    for dim in dims:
        x = jnp.fft.fft(x, axis=dim) if forward else jnp.fft.ifft(x, axis=dim, norm="forward")
    return x


def _normalized(x: Array, sizes: Sequence[int], normalization: int) -> Array:
    """The modes 0, 1 and 2 divide by 1, by the root of the number of points, and by that number."""
    return x * math.prod(sizes) ** (-normalization / 2) if normalization else x


def _check_dtype(x: torch.Tensor, *_: Any) -> None:
    if x.dtype not in (torch.float32, torch.float64, torch.complex64, torch.complex128):
        raise RuntimeError(f"Unsupported dtype {x.dtype} for an FFT")


@rule(aten._fft_c2c, check=_check_dtype)
def complex_to_complex(x: Array, dims: Sequence[int], normalization: int, forward: bool) -> Array:
    return _normalized(_transform(x, dims, forward), [x.shape[dim] for dim in dims], normalization)


@rule(aten._fft_r2c, check=_check_dtype)
def real_to_complex(x: Array, dims: Sequence[int], normalization: int, onesided: bool) -> Array:
    *others, last = dims
    spectrum = jnp.fft.rfft(x, axis=last) if onesided else _transform(x, [last], True)
    return _normalized(_transform(spectrum, others, True), [x.shape[dim] for dim in dims], normalization)


@rule(aten._fft_c2r, check=_check_dtype)
def complex_to_real(x: Array, dims: Sequence[int], normalization: int, length: int) -> Array:
    *others, last = dims
    half = jnp.moveaxis(_transform(x, others, False), last, -1)[..., : length // 2 + 1]
    # A real signal has no imaginary part at zero or at half the sampling rate, and PyTorch ignores what is there.
    half = lax.complex(half.real, jnp.where(2 * jnp.arange(half.shape[-1]) % length == 0, 0, half.imag))
    signal = jnp.moveaxis(jnp.fft.irfft(half, length, norm="forward"), -1, last)
    return _normalized(signal, [signal.shape[dim] for dim in dims], normalization)
