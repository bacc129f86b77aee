"""Jacobi's methods for Hermitian eigenvalues and for singular values, to the full precision of the dtype.

XLA's own stops at 1e-6 whatever the dtype, and JAX offers it on TPUs alone. Each function takes one matrix.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_tpu.lowering.ops.linalg.matrices import adjoint

_MAX_SWEEPS = 60

# The matrix, and the product of the rotations so far.
State = tuple[Array, Array]


def _rotation(first: Array, second: Array, between: Array) -> tuple[Array, Array]:
    """The cosine and sine that make the Hermitian [[first, between], [., second]] diagonal, by the smaller angle."""
    size, gap = jnp.abs(between), (second - first) / 2
    denominator = jnp.where(gap < 0, -1, 1) * (jnp.abs(gap) + jnp.hypot(gap, size))
    tangent = between / jnp.where(size == 0, 1, denominator)
    cosine = 1 / jnp.sqrt(1 + jnp.abs(tangent) ** 2)
    return cosine, cosine * tangent


def _rotate_columns(a: Array, partners: Array, cosine: Array, sine: Array) -> Array:
    return a * cosine - a[:, partners] * sine.conj()


def _sweep_until(converged: Callable[[Array], Array], rotate: Callable[[State, Array], State], a: Array) -> State:
    """A sweep is a round-robin tournament of the columns. In an odd number of them, one sits each round out."""
    size = a.shape[1]
    index = np.arange(size, dtype=np.int32)

    def play(turn: Array, state: State) -> State:
        return rotate(state, (turn - index) % size)

    def sweep(state: tuple[Array, State]) -> tuple[Array, State]:
        return state[0] + 1, lax.fori_loop(jnp.int32(0), jnp.int32(size), play, state[1])

    start = jnp.int32(0), (a, jnp.eye(size, dtype=a.dtype))
    return lax.while_loop(lambda state: (state[0] < _MAX_SWEEPS) & ~converged(state[1][0]), sweep, start)[1]


def _pair_rotations(squares: Array, between: Array, partners: Array) -> tuple[Array, Array]:
    """For each column, its part in the rotation of its pair. The earlier of the two decides."""
    index = jnp.arange(len(partners), dtype=jnp.int32)
    cosine, sine = _rotation(squares, squares[partners], jnp.where(index == partners, 0, between))
    earlier = index <= partners
    return jnp.where(earlier, cosine, cosine[partners]), jnp.where(earlier, sine, -sine[partners].conj())


def _scale(a: Array) -> Array:
    largest = jnp.abs(a).max()
    return jnp.where(largest == 0, 1, largest)


def _off_diagonal(a: Array) -> Array:
    return jnp.where(jnp.eye(len(a), dtype=bool), 0, jnp.abs(a))


def eigh(a: Array) -> tuple[Array, Array]:
    """Ascending eigenvalues, and their vectors."""
    scale = _scale(a)

    def rotate(state: State, partners: Array) -> State:
        a, vectors = state
        index = jnp.arange(len(a), dtype=jnp.int32)
        rotation = _pair_rotations(jnp.diagonal(a).real, a[index, partners], partners)
        a = _rotate_columns(adjoint(_rotate_columns(a, partners, *rotation)), partners, *rotation)
        zeroed = (index[:, None] == partners) & (index != partners)
        return jnp.where(zeroed, 0, (a + adjoint(a)) / 2), _rotate_columns(vectors, partners, *rotation)

    a, vectors = _sweep_until(lambda a: ~(_off_diagonal(a).max() > jnp.finfo(a.dtype).eps), rotate, a / scale)
    values = jnp.diagonal(a).real * scale
    order = jnp.argsort(values, dtype=jnp.int32)
    return values[order], vectors[:, order]


def svd(a: Array, full_matrices: bool) -> tuple[Array, Array, Array]:
    if a.shape[0] < a.shape[1]:
        u, values, vh = svd(adjoint(a), full_matrices)
        return adjoint(vh), values, adjoint(u)
    scale, eps = _scale(a), jnp.finfo(a.dtype).eps

    def orthogonal(a: Array) -> Array:
        lengths = jnp.linalg.norm(a, axis=0)
        # A column that is all rounding error never becomes orthogonal to the others.
        bound = eps * jnp.maximum(len(a) ** 0.5 * jnp.outer(lengths, lengths), eps)
        return ~(_off_diagonal(adjoint(a) @ a) > bound).any()

    def rotate(state: State, partners: Array) -> State:
        a, vectors = state
        rotation = _pair_rotations((a.conj() * a).real.sum(0), (a.conj() * a[:, partners]).sum(0), partners)
        return _rotate_columns(a, partners, *rotation), _rotate_columns(vectors, partners, *rotation)

    a, v = _sweep_until(orthogonal, rotate, a / scale)
    values = jnp.linalg.norm(a, axis=0)
    order = jnp.argsort(-values, dtype=jnp.int32)
    # QR normalizes the columns, and completes the basis where the singular values are zero.
    u, r = lax.linalg.qr(a[:, order], full_matrices=full_matrices)
    signs = jnp.where(jnp.diagonal(r).real < 0, -1, 1)
    return u, values[order] * scale, adjoint(v[:, order] * signs)
