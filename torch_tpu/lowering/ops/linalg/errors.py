"""The errors that a factorization reports through `info`."""

import torch
from jax import Array

from torch_tpu.lowering.context import fail_if
from torch_tpu.lowering.ops.templates import no_results
from torch_tpu.lowering.registry import aten, define, kernel, rule

_REASONS = {
    "solve": "The solver failed because the input matrix is singular.",
    "inv": "A diagonal element is zero, the inversion could not be completed because the input matrix is singular.",
    "cholesky": "The factorization could not be completed because the input is not positive-definite.",
    "lstsq": "The least squares solution could not be computed because the input matrix does not have full rank.",
    "svd": "The algorithm failed to converge because the input matrix contained non-finite values.",
    "eig": "The algorithm failed to converge because the input matrix is ill-conditioned or is not finite.",
    "_factor": "A pivot is zero, and solving with these factors would divide by it.",
}


def fail_as(name: str, condition: Array) -> None:
    """Raises what the CPU does when the function of this name fails."""
    reason = next((text for word, text in _REASONS.items() if word in name), "The algorithm failed.")
    fail_if(condition, RuntimeError if "_factor" in name else torch.linalg.LinAlgError, f"{name}: {reason}")


_CHECK_INFO = define("check_info(Tensor info, str name) -> ()")


@rule(_CHECK_INFO, meta=no_results, has_effect=True)
def check_info(info: Array, name: str) -> None:
    fail_as(name, info != 0)


@kernel(aten._linalg_check_errors, waits=True)
def check_errors(info: torch.Tensor, name: str, *, is_matrix: bool) -> None:
    """As on CUDA: the factors do not depend on `info`, so a later error would leave them to be read."""
    _CHECK_INFO(info, name)
