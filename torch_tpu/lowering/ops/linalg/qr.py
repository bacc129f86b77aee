"""The QR factorization and its Householder reflectors."""

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_tpu.lowering.ops.linalg.matrices import (
    check_factorable,
    check_matrices,
    column_major,
    identity_like,
)
from torch_tpu.lowering.registry import aten, rule


@rule(aten.linalg_qr, check=check_factorable)
def qr(a: Array, mode: str) -> tuple[Array, Array]:
    q, r = lax.linalg.qr(a, full_matrices=mode == "complete")
    return q, r


def _geqrf_meta(a: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    check_matrices("torch.geqrf", a)
    return column_major(a.shape, a.dtype), torch.empty((*a.shape[:-2], min(a.shape[-2:])), dtype=a.dtype, device="meta")


@rule(aten.geqrf, meta=_geqrf_meta, check=check_factorable)
def geqrf(a: Array) -> tuple[Array, Array]:
    transposed, scales = jnp.linalg.qr(a, mode="raw")
    return transposed.mT, scales


@rule(aten.linalg_householder_product, check=check_factorable)
def householder_product(reflectors: Array, scales: Array) -> Array:
    return lax.linalg.householder_product(reflectors, scales) if scales.size else identity_like(reflectors)


@rule(aten.ormqr, check=check_factorable)
def ormqr(reflectors: Array, scales: Array, x: Array, left: bool, transpose: bool) -> Array:
    if scales.size == 0:
        return x
    return lax.linalg.ormqr(reflectors[..., : scales.shape[-1]], scales, x, left=left, transpose=transpose)
