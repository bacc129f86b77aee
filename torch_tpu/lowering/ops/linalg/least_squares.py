"""torch.linalg.lstsq. The drivers differ in their outputs as on the CPU, and all but gels use the SVD."""

import jax.numpy as jnp
import torch
from jax import Array

from torch_tpu.lowering.ops.linalg.errors import fail_as
from torch_tpu.lowering.ops.linalg.matrices import (
    adjoint,
    check_factorable,
    check_matrices,
    column_major,
    diagonal,
    is_vector_rhs,
    is_zero,
    solve_triangular,
)
from torch_tpu.lowering.ops.linalg.qr import qr
from torch_tpu.lowering.ops.linalg.spectral import svd
from torch_tpu.lowering.registry import Scalar, aten, define, kernel, rule

_DRIVERS = ("gels", "gelsy", "gelsd", "gelss")

_least_squares = define(
    "least_squares(Tensor a, Tensor b, float rcond, bool full_rank) "
    "-> (Tensor solution, Tensor residuals, Tensor rank, Tensor singular_values)"
)


def _meta(a: torch.Tensor, b: torch.Tensor, rcond: float, full_rank: bool) -> tuple[torch.Tensor, ...]:
    batch, real = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.dtype.to_real()
    return (
        column_major((*batch, a.shape[-1], b.shape[-1]), a.dtype),
        torch.empty((*batch, b.shape[-1]), dtype=real, device="meta"),
        torch.empty(a.shape[:-2], dtype=torch.int64, device="meta"),
        torch.empty((*a.shape[:-2], min(a.shape[-2:])), dtype=real, device="meta"),
    )


def _solve_full_rank(a: Array, b: Array) -> Array:
    tall = a.shape[-2] >= a.shape[-1]
    q, r = qr(a if tall else adjoint(a), "reduced")
    # LAPACK gives zeros for a matrix of zeros, and refuses any other with a zero on this diagonal.
    blank = is_zero(a).all((-2, -1))
    fail_as("torch.linalg.lstsq", is_zero(diagonal(r)).any(-1) & ~blank)
    x = solve_triangular(r, adjoint(q) @ b, lower=False) if tall else q @ solve_triangular(adjoint(r), b, lower=True)
    return jnp.where(blank[..., None, None], 0, x)


@rule(_least_squares, meta=_meta)
def least_squares(a: Array, b: Array, rcond: Scalar, full_rank: bool) -> tuple[Array, Array, Array, Array]:
    rank = values = jnp.zeros(())
    if full_rank:
        x = _solve_full_rank(a, b)
    else:
        u, values, vh = svd(a, False, True)
        kept = values > jnp.asarray(rcond, values.dtype) * values[..., :1]
        x = adjoint(vh) @ (jnp.where(kept, 1 / values, 0)[..., None] * (adjoint(u) @ b))
        rank = kept.sum(-1)
    return x, jnp.square(jnp.abs(a @ x - b)).sum(-2), rank, values


@kernel(aten.linalg_lstsq)
def lstsq(
    a: torch.Tensor, b: torch.Tensor, rcond: float | None, *, driver: str | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    check_matrices("torch.linalg.lstsq", a)
    check_factorable(a, b)
    driver = "gelsy" if driver is None else driver.lower()
    if driver not in _DRIVERS:
        raise RuntimeError(f"torch.linalg.lstsq: parameter `driver` should be one of {_DRIVERS}, but got {driver}")
    is_vector, (rows, columns) = is_vector_rhs(a, b), a.shape[-2:]
    sides = b.unsqueeze(-1) if is_vector else b
    if b.dim() == 0 or a.dim() - b.dim() not in (0, 1) or sides.shape[-2] != rows:
        raise RuntimeError(
            f"torch.linalg.lstsq: other must have as many rows as input, and as many dimensions or one fewer, but "
            f"their sizes are {list(b.shape)} and {list(a.shape)}"
        )
    eps = torch.finfo(a.dtype).eps
    rcond = eps * max(rows, columns) if rcond is None else eps if rcond < 0 else rcond
    x, residuals, rank, values = _least_squares(a, sides, rcond, driver == "gels")
    has_values = driver in ("gelsd", "gelss")
    # Whether there are residuals depends on the rank, so these two drivers read one flag back.
    has_residuals = rows > columns and (driver == "gels" or (has_values and bool((rank == columns).all())))
    return (
        x.squeeze(-1) if is_vector else x,
        residuals if has_residuals else residuals.new_empty(0),
        rank.new_empty(0) if driver == "gels" else rank,
        values if has_values else values.new_empty(0),
    )
