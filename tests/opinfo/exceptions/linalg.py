"""Exceptions for matrix products, linear algebra, FFTs and special functions."""

import torch

from tests.opinfo.tolerance import Tolerance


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


_CPU_ROUNDS_PRODUCTS = Tolerance(
    "bfloat16", "The CPU rounds each product to bfloat16 before it adds them. We round the sum.", or_double=True
)
_SOLVE_GRADIENT = Tolerance(
    "gradient",
    "The condition number, squared, magnifies rounding: the CPU's gradient too is over 5e-7 of its largest element "
    "from float64's.",
    rtol=1e-4,
    atol=2e-5,
)
_RECURRENCE = Tolerance("float32", "Each step subtracts terms larger than its result, and XLA may fuse it.", 5e-5)

TOLERANCES = {
    "addr": [_CPU_ROUNDS_PRODUCTS],
    "erfinv": [Tolerance("gradient", "It is exp(y * y), which magnifies the last bit of y a dozen times.", rtol=4e-6)],
    "linalg.cross": [_CPU_ROUNDS_PRODUCTS],
    "linalg.householder_product": [
        Tolerance("gradient", "The formula inverts each reflector: both sides are 2e-5 from float64.", 1e-4, 3e-4)
    ],
    "linalg.lstsq": [_SOLVE_GRADIENT],
    "linalg.lstsq.grad_oriented": [_SOLVE_GRADIENT],
    "linalg.pinv.hermitian": [
        _SOLVE_GRADIENT,
        Tolerance("float32", "On a Zen 5 the CPU's answer is 4e-5 from float64's, and ours 7e-6.", or_double=True),
    ],
    "linalg.tensorsolve": [_SOLVE_GRADIENT],
    "matrix_exp": [
        Tolerance("float32 complex64", "Each squaring doubles the rounding error, on the CPU as here.", rtol=2e-5),
        Tolerance("gradient", "It is the exponential of a matrix of twice the size, whose elements cancel.", rtol=1e-4),
        Tolerance("bfloat16", "The CPU gives NaN and infinities in bfloat16.", or_double=True),
    ],
    "nn.functional.bilinear": [
        Tolerance("bfloat16", "The CPU rounds the first of the two products to bfloat16.", or_double=True)
    ],
    "special.hermite_polynomial_h": [_RECURRENCE],
    "special.hermite_polynomial_he": [_RECURRENCE],
}

INVARIANTS = {
    "linalg.svd": lambda result, *args, **kwargs: _svd(*result),
    "svd": _legacy_svd,
    "linalg.eigh": _eigh,
    "linalg.eig": _eig,
    "linalg.eigvals": lambda values, *args, **kwargs: values.gather(-1, _spectrum_order(values)),
}
