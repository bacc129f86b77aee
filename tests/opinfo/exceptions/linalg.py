"""Exceptions for matrix products, linear algebra, FFTs and special functions."""

import torch


def _distance_from_orthonormal(vectors):
    return vectors.mH @ vectors - torch.eye(vectors.shape[-1])


def _svd(u, values, vh):
    """Singular vectors are unique only up to a phase, and those of a complete basis not even so."""
    count = values.shape[-1]
    product = u[..., :count] * values[..., None, :] @ vh[..., :count, :]
    return values, product, _distance_from_orthonormal(u.detach()), _distance_from_orthonormal(vh.detach().mH)


def _legacy_svd(result, *args, compute_uv=True, **kwargs):
    return _svd(result.U, result.S, result.V.mH) if compute_uv else result


def _eigh(result, *args, **kwargs):
    """Eigenvectors are unique only up to a phase."""
    values, vectors = result
    return values, vectors * values[..., None, :] @ vectors.mH, _distance_from_orthonormal(vectors.detach())


def _spectrum_order(values):
    """Eigenvalues come in no set order. Sorting along a slanted line separates the two of a conjugate pair."""
    return (values.real + 0.37 * values.imag).argsort(-1)


def _eig(result, *args, **kwargs):
    values, vectors = result
    order = _spectrum_order(values)
    vectors = vectors.take_along_dim(order[..., None, :], -1)
    return values.gather(-1, order), vectors[..., :, None, :] * vectors[..., None, :, :].conj()


TOLERANCES = {}

INVARIANTS = {
    "linalg.svd": lambda result, *args, **kwargs: _svd(*result),
    "svd": _legacy_svd,
    "linalg.eigh": _eigh,
    "linalg.eig": _eig,
    "linalg.eigvals": lambda values, *args, **kwargs: values.gather(-1, _spectrum_order(values)),
}
