"""Eigenvalues of a general matrix by the shifted QR algorithm, for the platforms that have no LAPACK.

Each function takes one matrix. The work is in complex numbers, where the Schur form is a true triangle.
"""

import jax.numpy as jnp
from jax import Array, lax

from torch_tpu.lowering.ops.linalg.matrices import is_zero, pivot_size

_STEPS_PER_EIGENVALUE = 40
_BALANCING_SWEEPS = 4

# The matrix, and the product of the unitary transformations so far.
State = tuple[Array, Array]


def _phase(x: Array) -> Array:
    return jnp.where(is_zero(x), 1, x / jnp.abs(x))


def _balance(a: Array) -> tuple[Array, Array]:
    """A similar matrix whose rows are about as long as its columns, and the powers of two that made it."""
    index = jnp.arange(len(a), dtype=jnp.int32)

    def scale(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, scales = state
        k = step % len(a)
        row, column = pivot_size(a[k]).sum(), pivot_size(a[:, k]).sum()
        exponent = jnp.where((row > 0) & (column > 0), jnp.log2(row / column) / 2, 0).astype(jnp.int32)
        power = lax.bitcast_convert_type((jnp.clip(exponent, -30, 30) + 127) << 23, jnp.float32)
        factors = jnp.where(index == k, power, 1).astype(scales.dtype)
        return a * (factors / factors[:, None]), scales * factors

    steps = jnp.int32(_BALANCING_SWEEPS * len(a))
    return lax.fori_loop(jnp.int32(0), steps, scale, (a, jnp.ones(len(a), a.real.dtype)))


def _hessenberg(a: Array) -> State:
    index = jnp.arange(len(a), dtype=jnp.int32)

    def reflect(k: Array, state: State) -> State:
        a, q = state
        x = jnp.where(index > k, a[:, k], 0)
        v = x + jnp.where(index == k + 1, _phase(x[k + 1]) * jnp.linalg.norm(x), 0)
        length = jnp.linalg.norm(v)
        v = jnp.where(length == 0, 0, v / length)
        a = a - 2 * jnp.outer(v, v.conj() @ a)
        return a - 2 * jnp.outer(a @ v, v.conj()), q - 2 * jnp.outer(q @ v, v.conj())

    a, q = lax.fori_loop(jnp.int32(0), jnp.int32(len(a) - 2), reflect, (a, jnp.eye(len(a), dtype=a.dtype)))
    return jnp.triu(a, -1), q


def _shift(h: Array, last: Array, step: Array) -> Array:
    """The eigenvalue of the last 2 by 2 block that is nearer its corner. A stray shift now and then breaks cycles."""
    corner, coupling = h[last, last], h[last - 1, last] * h[last, last - 1]
    gap = (h[last - 1, last - 1] - corner) / 2
    root = jnp.sqrt(gap * gap + coupling)
    denominator = gap + jnp.where((gap.conj() * root).real < 0, -root, root)
    nearer = corner - jnp.where(is_zero(denominator), 0, coupling / denominator)
    return jnp.where(step % 10 == 9, corner + (0.7 + 0.3j) * jnp.abs(h[last, last - 1]), nearer)


def _chase(state: State, first: Array, last: Array, shift: Array) -> State:
    """One implicit QR step on the rows from `first` to `last`."""

    def mix(a: Array, k: Array, axis: int, c: Array, s: Array) -> Array:
        x, y = jnp.split(lax.dynamic_slice_in_dim(a, k, 2, axis), 2, axis)
        mixed = jnp.concatenate([c * x + s * y, c.conj() * y - s.conj() * x], axis)
        return lax.dynamic_update_slice_in_dim(a, mixed, k, axis)

    def rotate(k: Array, state: State) -> State:
        h, q = state
        x = jnp.where(k == first, h[k, k] - shift, h[k, k - 1])
        y = jnp.where(k == first, h[k + 1, k], h[k + 1, k - 1])
        length = jnp.hypot(jnp.abs(x), jnp.abs(y))
        c, s = jnp.where(length == 0, 1, x / length), jnp.where(length == 0, 0, y / length)
        return mix(mix(h, k, 0, c.conj(), s.conj()), k, 1, c, s), mix(q, k, 1, c, s)

    h, q = lax.fori_loop(first, last, rotate, state)
    return jnp.triu(h, -1), q


def _deflate(h: Array) -> Array:
    main, eps = pivot_size(jnp.diagonal(h)), jnp.finfo(h.dtype).eps
    bound = eps * jnp.maximum(main + jnp.roll(main, 1), eps)
    return jnp.where(jnp.tri(len(h), k=-1, dtype=bool) & ~(pivot_size(h) > bound[:, None]), 0, h)


def _schur(a: Array) -> State:
    rows = jnp.arange(1, len(a), dtype=jnp.int32)

    def unfinished(state: tuple[Array, State]) -> Array:
        return (state[0] < _STEPS_PER_EIGENVALUE * len(a)) & ~is_zero(jnp.diagonal(state[1][0], -1)).all()

    def iterate(state: tuple[Array, State]) -> tuple[Array, State]:
        step, (h, q) = state
        split = is_zero(jnp.diagonal(h, -1))
        last = jnp.where(split, 0, rows).max()
        first = jnp.where(split & (rows < last), rows, 0).max()
        h, q = _chase((h, q), first, last, _shift(h, last, step))
        return step + 1, (_deflate(h), q)

    h, q = _hessenberg(a)
    return lax.while_loop(unfinished, iterate, (jnp.int32(0), (_deflate(h), q)))[1]


def _triangle_eigenvectors(t: Array) -> Array:
    """Substitutes backwards for all the vectors at once, scaling each down as it grows."""
    index, values, eps = jnp.arange(len(t), dtype=jnp.int32), jnp.diagonal(t), jnp.finfo(t.dtype).eps
    least = eps * jnp.maximum(pivot_size(values), eps)

    def substitute(step: Array, x: Array) -> Array:
        k = len(t) - 1 - step
        gap = values - values[k]
        row = (jnp.where(index > k, t[k], 0) @ x) / jnp.where(pivot_size(gap) < least, least, gap)
        row = jnp.where(index > k, row, x[k])
        return x.at[k].set(row) / jnp.maximum(pivot_size(row), 1)

    return lax.fori_loop(jnp.int32(0), jnp.int32(len(t)), substitute, jnp.eye(len(t), dtype=t.dtype))


def _pair_conjugates(values: Array) -> Array:
    """Makes the spectrum of a real matrix exactly symmetric: real values, and conjugate pairs."""
    partners = lax.argmin(pivot_size(values[:, None] - values.conj()), 1, jnp.int32)
    mutual = partners[partners] == jnp.arange(len(values), dtype=jnp.int32)
    return jnp.where(mutual, (values + values[partners].conj()) / 2, values)


def eig(a: Array) -> tuple[Array, Array]:
    """The values, NaN if they did not converge, and unit vectors whose largest element is real, as LAPACK's are."""
    matrix = a.astype(jnp.result_type(a.dtype, jnp.complex64))
    if len(a) == 1:
        return matrix[0], jnp.ones_like(matrix)
    matrix, scales = _balance(matrix)
    largest = pivot_size(matrix).max()
    t, q = _schur(matrix / jnp.where(largest == 0, 1, largest))
    values = jnp.where(is_zero(jnp.diagonal(t, -1)).all(), jnp.diagonal(t) * largest, jnp.nan)
    vectors = scales[:, None] * (q @ _triangle_eigenvectors(t))
    peaks = jnp.take_along_axis(vectors, lax.argmax(jnp.abs(vectors), 0, jnp.int32)[None], 0)
    vectors = vectors / peaks
    return values if jnp.iscomplexobj(a) else _pair_conjugates(values), vectors / jnp.linalg.norm(vectors, axis=0)
