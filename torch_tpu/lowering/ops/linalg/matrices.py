"""What the factorizations share. An array here is a batch of matrices, unless a function says otherwise."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_tpu.lowering.ops.arguments import check_same_dtype


def check_factorable(*arguments: Any, **_: Any) -> None:
    """The tensors have one dtype, and it is one of the four that LAPACK has."""
    check_same_dtype(*arguments)
    dtype = arguments[0].dtype
    if dtype not in (torch.float32, torch.float64, torch.complex64, torch.complex128):
        raise NotImplementedError(f"Linear algebra needs a float32, float64 or complex tensor, but got {dtype}")


def check_factored_system(factors: torch.Tensor, pivots: torch.Tensor, b: torch.Tensor, **_: Any) -> None:
    check_factorable(factors, b)


def check_matrices(name: str, a: torch.Tensor, *, square: bool = False) -> None:
    if a.dim() < 2:
        raise RuntimeError(f"{name}: The input tensor must have at least 2 dimensions, but has {a.dim()}.")
    if square and a.shape[-2] != a.shape[-1]:
        raise RuntimeError(
            f"{name}: A must be batches of square matrices, but they are {a.shape[-2]} by {a.shape[-1]} matrices"
        )


def column_major(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """A meta tensor with the strides that LAPACK gives its results."""
    return torch.empty((*shape[:-2], shape[-1], shape[-2]), dtype=dtype, device="meta").mT


def is_vector_rhs(a: Array | torch.Tensor, b: Array | torch.Tensor) -> bool:
    return b.ndim == 1 or tuple(b.shape) == tuple(a.shape[:-1])


def adjoint(a: Array) -> Array:
    return a.mT.conj()


def diagonal(a: Array) -> Array:
    return jnp.diagonal(a, axis1=-2, axis2=-1)


def identity_like(a: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(a.shape[-2], a.shape[-1], dtype=a.dtype), a.shape)


def from_lower(a: Array, *, hermitian: bool = True) -> Array:
    """The whole of a Hermitian or symmetric matrix, of which only the lower triangle is read."""
    if not hermitian:
        return jnp.tril(a) + jnp.tril(a, -1).mT
    return jnp.where(jnp.eye(a.shape[-1], dtype=bool), a.real, jnp.tril(a) + adjoint(jnp.tril(a)))


def is_zero(x: Array) -> Array:
    return (x.real == 0) & (x.imag == 0)


def pivot_size(x: Array) -> Array:
    """The measure by which LAPACK chooses pivots."""
    return jnp.abs(x.real) + jnp.abs(x.imag)


def first_true(flags: Array) -> Array:
    """LAPACK's `info`: the position of the first flag along the last dimension, from 1, or 0 if there is none."""
    beyond = flags.shape[-1] + 1
    return jnp.where(flags, jnp.arange(1, beyond, dtype=jnp.int32), beyond).min(-1, initial=beyond) % beyond


def transposition(size: int, i: Array, j: Array) -> Array:
    """The indices that exchange two positions."""
    index = jnp.arange(size, dtype=jnp.int32)
    return jnp.where(index == i, j, jnp.where(index == j, i, index))


def broadcast_batches(*matrices: Array) -> list[Array]:
    batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in matrices))
    return [jnp.broadcast_to(x, batch + x.shape[-2:]) for x in matrices]


def each_matrix(function: Callable[..., Any], *arrays: Array) -> Any:
    """Applies a function of one matrix over the batch dimensions of the first array."""
    for _ in arrays[0].shape[:-2]:
        function = jax.vmap(function)
    return function(*arrays)


def solve_triangular(a: Array, b: Array, *, lower: bool, left: bool = True, unit: bool = False) -> Array:
    a, b = broadcast_batches(a, b)
    return lax.linalg.triangular_solve(a, b, left_side=left, lower=lower, unit_diagonal=unit) if b.size else b
