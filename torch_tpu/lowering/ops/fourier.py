"""The three transforms of which torch.fft, stft and istft are made."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_tpu.lowering.context import on_tpu
from torch_tpu.lowering.registry import aten, rule

_DIRECT_LENGTH = 64


def _roots_of_unity(rows: int, columns: int, order: int) -> np.ndarray[Any, Any]:
    return np.exp(-2j * np.pi * (np.outer(np.arange(rows), np.arange(columns)) % order) / order)


def fft_by_products(x: Array) -> Array:
    """Transforms the last dimension of a complex128 array, which the TPU compiler's own FFT refuses."""
    *batch, n = x.shape
    if n <= _DIRECT_LENGTH:
        return x @ _roots_of_unity(n, n, n)
    rows = next(factor for factor in range(math.isqrt(n), 0, -1) if n % factor == 0)
    if rows == 1:  # A prime length is a convolution with a chirp, which can be padded to a power of two.
        size = 1 << (2 * n - 1).bit_length()
        chirp = np.exp(-1j * np.pi * (np.arange(n) ** 2 % (2 * n)) / n)
        response = np.fft.fft(np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]]).conj()) / size
        padded = jnp.concatenate([x * chirp, lax.full((*batch, size - n), np.complex128(0))], -1)
        return fft_by_products((fft_by_products(padded) * response).conj()).conj()[..., :n] * chirp
    grid = fft_by_products(x.reshape(*batch, rows, n // rows).mT).mT * _roots_of_unity(rows, n // rows, n)
    return fft_by_products(grid).mT.reshape(x.shape)


def _needs_products(x: Array) -> bool:
    return on_tpu() and x.dtype in (jnp.float64, jnp.complex128)


def _transform(x: Array, dims: Sequence[int], forward: bool) -> Array:
    """Unscaled, in either direction."""
    for dim in dims:
        if _needs_products(x):
            last = jnp.moveaxis(lax.complex(x.real, x.imag), dim, -1)  # The compiler has no conversion to complex128.
            x = jnp.moveaxis(fft_by_products(last) if forward else fft_by_products(last.conj()).conj(), -1, dim)
        else:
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
    if onesided and not _needs_products(x):
        spectrum = jnp.fft.rfft(x, axis=last)
    else:
        kept = x.shape[last] // 2 + 1 if onesided else None
        spectrum = lax.slice_in_dim(_transform(x, [last], True), 0, kept, axis=last)
    return _normalized(_transform(spectrum, others, True), [x.shape[dim] for dim in dims], normalization)


@rule(aten._fft_c2r, check=_check_dtype)
def complex_to_real(x: Array, dims: Sequence[int], normalization: int, length: int) -> Array:
    *others, last = dims
    half = jnp.moveaxis(_transform(x, others, False), last, -1)[..., : length // 2 + 1]
    # A real signal has no imaginary part at zero or at half the sampling rate, and PyTorch ignores what is there.
    half = lax.complex(half.real, jnp.where(2 * jnp.arange(half.shape[-1]) % length == 0, 0, half.imag))
    if _needs_products(x):
        mirrored = jnp.flip(half[..., 1 : (length + 1) // 2], -1).conj()
        signal = _transform(jnp.concatenate([half, mirrored], -1), [-1], False).real
    else:
        signal = jnp.fft.irfft(half, length, norm="forward")
    signal = jnp.moveaxis(signal, -1, last)
    return _normalized(signal, [signal.shape[dim] for dim in dims], normalization)
