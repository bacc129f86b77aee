"""The Bunch-Kaufman factorization of a symmetric or Hermitian matrix, with LAPACK's pivots and packing."""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax

from torch_tpu.lowering.context import fail_if
from torch_tpu.lowering.ops.linalg.errors import fail_as
from torch_tpu.lowering.ops.linalg.matrices import (
    broadcast_batches,
    check_factorable,
    check_factored_system,
    each_matrix,
    first_true,
    from_lower,
    pivot_size,
    solve_triangular,
    transposition,
)
from torch_tpu.lowering.registry import aten, rule

_THRESHOLD = (1 + math.sqrt(17)) / 8  # Bounds the growth of the elements equally for both sizes of pivot.


def _mirror(x: Array, hermitian: bool) -> Array:
    return x.conj() if hermitian else x


def _solve_pair(first: Array, below: Array, second: Array, x: Array, y: Array, hermitian: bool) -> tuple[Array, Array]:
    """Solves with a 2 by 2 pivot. Dividing by its largest element, the one below the diagonal, avoids overflow."""
    above = _mirror(below, hermitian)
    first, second, x, y = first / above, second / below, x / above, y / below
    determinant = first * second - 1
    return (second * x - y) / determinant, (first * y - x) / determinant


def _choose_pivot(a: Array, k: Array) -> tuple[Array, Array, Array]:
    """The row to bring up, whether it makes a 2 by 2 pivot, and whether column k has no pivot at all."""
    index = jnp.arange(len(a), dtype=jnp.int32)
    column = jnp.where(index > k, pivot_size(a[:, k]), 0)
    row, corner, largest = lax.argmax(column, 0, jnp.int32), pivot_size(a[k, k]), column.max()
    rival = jnp.where((index >= k) & (index != row), pivot_size(a[row]), 0).max()
    singular = (jnp.maximum(corner, largest) == 0) | jnp.isnan(corner)
    stays = singular | (corner >= _THRESHOLD * largest) | (corner >= _THRESHOLD * largest * (largest / rival))
    stays |= k == len(a) - 1
    return jnp.where(stays, k, row), ~stays & (pivot_size(a[row, row]) < _THRESHOLD * rival), singular


def _factor(a: Array, hermitian: bool) -> tuple[Array, Array, Array]:
    size = len(a)
    index = jnp.arange(size, dtype=jnp.int32)

    def eliminate(state: tuple[Array, ...]) -> tuple[Array, ...]:
        k, a, packed, pivots, zeros = state
        row, paired, singular = _choose_pivot(a, k)
        last = k + paired
        order = transposition(size, last, row)
        a = a[order][:, order]
        x, y = (jnp.where(index > last, a[:, column], 0) for column in (k, last))
        pair = _solve_pair(a[k, k], a[k, last], a[last, last], x, y, hermitian)
        first = jnp.where(paired, pair[0], jnp.where(singular, 0, x / a[k, k]))
        second = jnp.where(paired, pair[1], 0)
        eliminated = (index >= k) & (index <= last)
        columns = jnp.where(index[:, None] > last, jnp.where(index == k, first[:, None], second[:, None]), a)
        rest = a - jnp.outer(first, _mirror(x, hermitian)) - jnp.outer(second, _mirror(y, hermitian))
        return (
            last + 1,
            from_lower(rest, hermitian=hermitian),
            jnp.where(eliminated, columns, packed),
            jnp.where(eliminated, jnp.where(paired, -row - 1, row + 1), pivots),
            zeros | (eliminated & singular),
        )

    start: tuple[Array, ...] = jnp.int32(0), from_lower(a, hermitian=hermitian), a, index, jnp.zeros(size, bool)
    _, _, packed, pivots, zeros = lax.while_loop(lambda state: state[0] < size, eliminate, start)
    return jnp.tril(packed), pivots, first_true(zeros)


@rule(aten.linalg_ldl_factor_ex, check=check_factorable)
def ldl_factor(a: Array, *, hermitian: bool, check_errors: bool) -> tuple[Array, Array, Array]:
    if a.size == 0:
        return a, jnp.int32(0), jnp.int32(0)
    packed, pivots, info = each_matrix(functools.partial(_factor, hermitian=hermitian), a)
    if check_errors:
        fail_as("torch.linalg.ldl_factor_ex", info != 0)
    return packed, pivots, info


def _solve(packed: Array, pivots: Array, b: Array, hermitian: bool) -> Array:
    size = len(packed)
    index = jnp.arange(size, dtype=jnp.int32)
    opens = (pivots < 0) & (jnp.cumsum(pivots < 0, dtype=jnp.int32) % 2 == 1)
    closes = (pivots < 0) & ~opens

    # LAPACK leaves each exchange out of the columns before it. With them, L is an ordinary triangle.
    def exchange(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        lower, order = state
        swap = jnp.where(closes[k], index, transposition(size, k + opens[k], jnp.abs(pivots[k]) - 1))
        return jnp.where(index < k, lower[swap], lower), order[swap]

    lower = jnp.where(index[:, None] > index + opens, packed, 0)
    lower, order = lax.fori_loop(jnp.int32(0), jnp.int32(size), exchange, (lower, index))
    x = solve_triangular(lower, b[order], lower=True, unit=True)
    main = (jnp.diagonal(packed).real if hermitian else jnp.diagonal(packed))[:, None]
    below = jnp.append(jnp.diagonal(packed, -1), 1)[:, None]
    first, second = _solve_pair(main, below, jnp.roll(main, -1, 0), x, jnp.roll(x, -1, 0), hermitian)
    x = jnp.where(opens[:, None], first, jnp.where(closes[:, None], jnp.roll(second, 1, 0), x / main))
    x = solve_triangular(_mirror(lower.T, hermitian), x, lower=False, unit=True)
    return x[jnp.argsort(order, dtype=jnp.int32)]


@rule(aten.linalg_ldl_solve, check=check_factored_system)
def ldl_solve(packed: Array, pivots: Array, b: Array, *, hermitian: bool) -> Array:
    size = packed.shape[-1]
    fail_if((pivots == 0) | (jnp.abs(pivots) > size), RuntimeError, f"pivots must be from 1 to {size} in magnitude")
    packed, pivots, b = broadcast_batches(packed, pivots.astype(jnp.int32)[..., None], b)
    return each_matrix(functools.partial(_solve, hermitian=hermitian), packed, pivots[..., 0], b)
