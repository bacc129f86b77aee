"""The LU factorization, and what is computed from it: solutions, inverses and determinants."""

import functools

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_tpu.lowering.context import fail_if, on_tpu
from torch_tpu.lowering.ops.linalg.errors import fail_as
from torch_tpu.lowering.ops.linalg.matrices import (
    adjoint,
    broadcast_batches,
    check_factorable,
    check_factored_system,
    check_matrices,
    diagonal,
    each_matrix,
    first_true,
    identity_like,
    is_vector_rhs,
    is_zero,
    pivot_size,
    solve_triangular,
    transposition,
)
from torch_tpu.lowering.registry import aten, define, kernel, rule


def lu_by_columns(a: Array, pivot: bool) -> tuple[Array, Array]:
    """Factors one matrix. The pivots count from 0."""
    rows, columns = (jnp.arange(size, dtype=jnp.int32) for size in a.shape)

    def eliminate(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, pivots = state
        if pivot:
            row = lax.argmax(jnp.where(rows >= k, pivot_size(a[:, k]), -1), 0, jnp.int32)
            a, pivots = a[transposition(len(rows), k, row)], pivots.at[k].set(row)
        multipliers = (a[:, k] / jnp.where(is_zero(a[k, k]), 1, a[k, k]))[:, None]
        updated = jnp.where(columns == k, multipliers, a - multipliers * a[k])
        return jnp.where((rows[:, None] > k) & (columns >= k), updated, a), pivots

    count = min(a.shape)
    return lax.fori_loop(jnp.int32(0), jnp.int32(count), eliminate, (a, rows[:count]))


@rule(aten.linalg_lu_factor_ex, check=check_factorable)
def lu_factor(a: Array, *, pivot: bool = True, check_errors: bool = False) -> tuple[Array, Array, Array]:
    if a.size == 0:
        lu, pivots = a, jnp.zeros((*a.shape[:-2], min(a.shape[-2:])), jnp.int32)
    elif not pivot or (on_tpu() and a.dtype == jnp.float64):  # The TPU compiler's LU is for 32 bits alone.
        lu, pivots = each_matrix(functools.partial(lu_by_columns, pivot=pivot), a)
    else:
        lu, pivots, _ = lax.linalg.lu(a)
    info = first_true(is_zero(diagonal(lu)))
    if check_errors:
        fail_as("torch.linalg.lu_factor_ex", info != 0)
    return lu, pivots + 1, info


def _row_order(pivots: Array, rows: int) -> Array:
    """Which row of the matrix each row of its factors came from."""
    if pivots.size == 0:
        return jnp.broadcast_to(jnp.arange(rows, dtype=jnp.int32), (*pivots.shape[:-1], rows))
    return lax.linalg.lu_pivots_to_permutation(pivots - 1, rows)


def _check_pivot_range(pivots: Array, rows: int) -> None:
    fail_if((pivots < 1) | (pivots > rows), RuntimeError, f"pivots must be between 1 and {rows}, the number of rows")


def _check_pivot_shape(lu: torch.Tensor, pivots: torch.Tensor, unpack_data: bool, unpack_pivots: bool) -> None:
    expected = (*lu.shape[:-2], min(lu.shape[-2:]))
    if unpack_pivots and pivots.shape != expected:
        raise RuntimeError(f"lu_unpack: Expected LU_pivots of size {list(expected)}, but got {list(pivots.shape)}")


@rule(aten.lu_unpack, check=_check_pivot_shape)
def lu_unpack(lu: Array, pivots: Array, unpack_data: bool, unpack_pivots: bool) -> tuple[Array | None, Array, Array]:
    rows, count = lu.shape[-2], min(lu.shape[-2:])
    permutation = None
    if unpack_pivots:
        _check_pivot_range(pivots, rows)
        permutation = jnp.arange(rows, dtype=jnp.int32)[:, None] == _row_order(pivots, rows)[..., None, :]
    return permutation, (jnp.tril(lu, -1) + identity_like(lu))[..., :count], jnp.triu(lu)[..., :count, :]


@rule(aten.linalg_lu, check=check_factorable)
def linalg_lu(a: Array, *, pivot: bool) -> tuple[Array | None, Array, Array]:
    return lu_unpack(*lu_factor(a, pivot=pivot)[:2], True, pivot)


def _solve_factored(lu: Array, pivots: Array, b: Array, left: bool, of_adjoint: bool) -> Array:
    if not left:
        return adjoint(_solve_factored(lu, pivots, adjoint(b), True, not of_adjoint))
    order, b = broadcast_batches(_row_order(pivots, lu.shape[-1])[..., None], b)
    if b.size == 0:
        return b
    if of_adjoint:
        x = solve_triangular(adjoint(lu), solve_triangular(adjoint(lu), b, lower=True), lower=False, unit=True)
        return jnp.take_along_axis(x, jnp.argsort(order, -2, dtype=jnp.int32), -2, mode="clip")
    b = jnp.take_along_axis(b, order, -2, mode="clip")
    return solve_triangular(lu, solve_triangular(lu, b, lower=True, unit=True), lower=False)


@rule(aten.linalg_lu_solve, check=check_factored_system)
def lu_solve(lu: Array, pivots: Array, b: Array, *, left: bool, adjoint: bool) -> Array:
    _check_pivot_range(pivots, lu.shape[-1])
    return _solve_factored(lu, pivots, b, left, adjoint)


@rule(aten._linalg_solve_ex, check=check_factorable)
def solve(a: Array, b: Array, *, left: bool, check_errors: bool) -> tuple[Array, Array, Array, Array]:
    lu, pivots, info = lu_factor(a)
    if check_errors:
        fail_as("torch.linalg.solve_ex", info != 0)
    if is_vector_rhs(a, b):
        return _solve_factored(lu, pivots, b[..., None], left, False)[..., 0], lu, pivots, info
    return _solve_factored(lu, pivots, b, left, False), lu, pivots, info


@rule(aten.linalg_inv_ex, check=check_factorable)
def inverse(a: Array, *, check_errors: bool) -> tuple[Array, Array]:
    lu, pivots, info = lu_factor(a)
    if check_errors:
        fail_as("linalg.inv_ex", info != 0)
    return _solve_factored(lu, pivots, identity_like(a), True, False), info


_determinants = define("determinants_of_lu(Tensor lu, Tensor pivots) -> (Tensor det, Tensor sign, Tensor logabsdet)")


def _determinants_meta(lu: torch.Tensor, pivots: torch.Tensor) -> list[torch.Tensor]:
    return [torch.empty(lu.shape[:-2], dtype=x, device="meta") for x in (lu.dtype, lu.dtype, lu.dtype.to_real())]


@rule(_determinants, meta=_determinants_meta)
def determinants_of_lu(lu: Array, pivots: Array) -> tuple[Array, Array, Array]:
    factors = jnp.where(pivots == jnp.arange(1, lu.shape[-1] + 1, dtype=jnp.int32), diagonal(lu), -diagonal(lu))
    size = jnp.abs(factors)
    sign = (factors / size if jnp.iscomplexobj(lu) else jnp.sign(factors)).prod(-1)
    singular = (size == 0).any(-1)
    return factors.prod(-1), jnp.where(singular, 0, sign), jnp.log(size).sum(-1)


def _factor_for_determinant(name: str, a: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """PyTorch's derivatives expect the factors of the transpose where `a` is contiguous, which a rule cannot see."""
    check_matrices(name, a, square=True)
    lu, pivots, _ = torch.linalg.lu_factor_ex(a.mT if a.is_contiguous() and not a.is_complex() else a)
    return lu, pivots


@kernel(aten._linalg_det)
def det(a: torch.Tensor) -> tuple[torch.Tensor, ...]:
    factors = _factor_for_determinant("linalg.det", a)
    return _determinants(*factors)[0], *factors


@kernel(aten._linalg_slogdet)
def slogdet(a: torch.Tensor) -> tuple[torch.Tensor, ...]:
    factors = _factor_for_determinant("linalg.slogdet", a)
    return *_determinants(*factors)[1:], *factors
