"""OpInfo draws from (-9, 9). These go to the poles, the infinities and far out."""

import math

import numpy as np
import pytest
import scipy.special
import torch
from torch import special

from tests.support.counting import counting
from tests.support.parity import assert_close, assert_matches_cpu

EDGES = [0.0, -0.0, 1, -1, 2, -2, 0.5, math.inf, -math.inf, math.nan]

# The CPU's own J and Y are right to only about seven digits in float64, so SciPy is the oracle for precision.
ORACLES = {
    special.bessel_j0: lambda x: scipy.special.jv(0, x),
    special.bessel_j1: lambda x: scipy.special.jv(1, x),
    special.bessel_y0: lambda x: scipy.special.yv(0, x),
    special.bessel_y1: lambda x: scipy.special.yv(1, x),
    special.scaled_modified_bessel_k0: scipy.special.k0e,
    special.scaled_modified_bessel_k1: scipy.special.k1e,
    special.erfcx: scipy.special.erfcx,
    lambda x: special.log_ndtr(-x): lambda x: scipy.special.log_ndtr(-x),
    lambda x: special.airy_ai(x.clamp(max=6)): lambda x: scipy.special.airy(np.minimum(x, 6))[0],
    lambda x: special.airy_ai(-x.clamp(max=6)): lambda x: scipy.special.airy(-np.minimum(x, 6))[0],
    lambda x: special.zeta(2.5, x): lambda x: scipy.special.zeta(2.5, x),
    lambda x: special.polygamma(1, x): lambda x: scipy.special.polygamma(1, x),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_precision_over_ten_decades(dtype):
    x = torch.logspace(-5, 5, 400, dtype=dtype)
    results = [function(x.to("tpu")) for function in ORACLES]
    eps = torch.finfo(dtype).eps
    expected = [torch.from_numpy(oracle(x.double().numpy())).to(dtype) for oracle in ORACLES.values()]
    assert_close(results, expected, rtol=32 * eps, atol=8 * eps)


def test_erfinv_keeps_its_digits_next_to_one():
    assert_matches_cpu(torch.erfinv, torch.logspace(-7, 0, 200) - 1, rtol=4e-7, atol=0)


def test_poles_and_infinities():
    names = (
        "airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 digamma entr erfcx erfinv gammaln i0 i0e i1 i1e log_ndtr "
        "ndtri modified_bessel_k0 modified_bessel_k1 scaled_modified_bessel_k0 scaled_modified_bessel_k1 "
        "spherical_bessel_j0"
    )
    assert_matches_cpu(lambda x: {name: getattr(special, name)(x) for name in names.split()}, torch.tensor(EDGES))


def test_poles_and_infinities_of_two_arguments():
    def program(x):
        return special.gammainc(x[:, None], x), special.gammaincc(x[:, None], x), special.xlog1py(x[:, None], x)

    assert_matches_cpu(program, torch.tensor(EDGES))


def test_zeta_at_poles_and_negative_arguments():
    s, q = torch.tensor([0.5, 1, 1.5, 2, 3, 40, math.nan]), torch.tensor([-20.25, -2, -0.25, 0, 0.5, 3, 1e6])
    assert_matches_cpu(special.zeta, s[:, None], q)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 5e-6), (torch.float64, 1e-10)])
def test_incomplete_gamma_of_a_large_shape(dtype, limit):
    a = torch.tensor([19, 21, 1e2, 9e3, 11e3, 1e5, 1e20], dtype=dtype)[:, None]
    x = torch.cat([a + a.sqrt() * torch.linspace(-4, 4, 17), a * torch.logspace(-3, 3, 7)], 1)
    expected = torch.from_numpy(scipy.special.gammainc(a.double().numpy(), x.double().numpy())).to(dtype)
    a, x = a.to("tpu"), x.to("tpu")
    assert_close((special.gammainc(a, x), special.gammaincc(a, x)), (expected, 1 - expected), rtol=0, atol=limit)


def test_polynomials_at_their_ends_and_odd_degrees():
    def program(x, n):
        return {name: getattr(special, name)(x, n) for name in dir(special) if "polynomial" in name}

    x = torch.tensor([-1.5, -1, -0.3, 0, 0.7, 1, 2], dtype=torch.float64)
    assert_matches_cpu(program, x[:, None], torch.tensor([-1, -0.5, 0, 1, 2.9, 7, 30], dtype=torch.float64))


def test_a_new_degree_compiles_nothing():
    x = torch.linspace(-1, 1, 5).to("tpu")
    special.legendre_polynomial_p(x, 3.0).cpu()
    with counting() as counts:
        special.legendre_polynomial_p(x, 4.0).cpu()
    assert counts["compiles"] == 0


def test_complex_input_raises_at_the_call():
    with pytest.raises(NotImplementedError, match="complex"):
        torch.lgamma(torch.ones(2, dtype=torch.complex64).to("tpu"))
