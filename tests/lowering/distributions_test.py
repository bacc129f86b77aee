"""The device's draws follow the same distributions as the CPU's."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from tests.support.parity import assert_close

SIZE = 20_000
# Two samples of one distribution are further apart than this, by Kolmogorov and Smirnov, once in a million times.
LIMIT = math.sqrt(math.log(2e6) / SIZE)


def column(x, *numbers):
    return x.new_tensor(numbers)[:, None].expand(-1, SIZE)


DRAWS = {
    "uniform": lambda x: [x.uniform_(-2, 3), x.double().uniform_(), x.cfloat().uniform_().imag],
    "normal": lambda x: [x.normal_(1, 2), x.double().normal_(), x.cfloat().normal_(1, 2).imag],
    "normal of tensors": lambda x: [torch.normal(x + 1, 2), torch.normal(1, x + 2), torch.normal(x + 1, x + 3)],
    "log_normal": lambda x: [x.log_normal_(0.5, 0.3)],
    "cauchy": lambda x: [x.cauchy_(1, 2)],
    "exponential": lambda x: [x.exponential_(3)],
    "geometric": lambda x: [x.long().geometric_(0.2), x.geometric_(0.9)],
    "bernoulli": lambda x: [(x + 0.3).bernoulli(), x.bool().bernoulli_(0.9)],
    "integers": lambda x: [x.long().random_(-3, 4), x.long().random_(-(2**63), None), x.long().random_(), x.random_()],
    "narrow integers": lambda x: [x.byte().random_(), x.bool().random_(), x.bfloat16().random_(), x.int().random_(5)],
    "poisson": lambda x: torch.poisson(column(x, 0, 0.5, 30, 900, 1100, 1e6)),
    "binomial": lambda x: torch.binomial(column(x, 0, 5, 5, 200, 1e4), column(x, 0.5, 0.3, 1, 0.8, 0.4)),
    "float64 poisson": lambda x: torch.poisson(column(x.double(), 0, 0.5, 9.9, 10, 30, 1e4, 1e7, 1e12)),
    "binomial of many trials": lambda x: torch.binomial(column(x, 9, 1e6, 1e8, 1e9), column(x, 0.5, 0.3, 0.9, 1e-9)),
    "float64 binomial": lambda x: torch.binomial(
        column(x.double(), 0, 5, 5, 5, 21, 200, 1e9, 1e12), column(x.double(), 0.5, 0, 0.3, 1, 0.5, 0.8, 0.3, 1 - 1e-11)
    ),
    "float64 multinomial": lambda x: column(x.double(), 1e-300, 0, 5e-300, 2e-300).t().multinomial(2).t(),
    "gamma": lambda x: torch._standard_gamma(column(x, 0.05, 0.7, 1, 4, 1e5)),
    "dirichlet": lambda x: torch._sample_dirichlet(column(x, 0.3, 1, 6).t()).t(),
    "multinomial": lambda x: [x.new_tensor([1, 0, 5, 2]).multinomial(SIZE, replacement=True)],
    "multinomial without replacement": lambda x: column(x, 1, 0, 5, 2).t().multinomial(3).t(),
}


def distance(a, b):
    """The largest gap between two samples' cumulative distributions."""
    a, b = a.double().sort().values, b.double().sort().values
    points = torch.cat([a, b])
    return (torch.searchsorted(a, points, right=True) - torch.searchsorted(b, points, right=True)).abs().max() / SIZE


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_distributed_as_on_the_cpu(name):
    torch.manual_seed(0)
    ours, theirs = (DRAWS[name](torch.zeros(SIZE, device=device)) for device in ("tpu", "cpu"))
    distances = [float(distance(a.cpu(), b)) for a, b in zip(ours, theirs, strict=True)]
    assert all(found < LIMIT for found in distances), distances


def test_randperm_shuffles_every_number():
    torch.manual_seed(0)
    order = torch.randperm(SIZE, device="tpu").cpu()
    assert order.sort().values.equal(torch.arange(SIZE))
    assert abs(torch.corrcoef(torch.stack([order, torch.arange(SIZE)]).double())[0, 1]) < 5 / math.sqrt(SIZE)


def test_multinomial_never_draws_a_weight_of_zero():
    torch.manual_seed(0)
    weights = torch.rand(2, 60_000) * (torch.rand(2, 60_000) < 0.3)
    assert weights.gather(1, weights.to("tpu").multinomial(200_000, replacement=True).cpu()).all()


def test_float64_probabilities_are_finer_than_a_float32_draw():
    def draw(p):
        torch.manual_seed(0)
        return p.to("tpu").bernoulli().cpu()

    torch.manual_seed(0)
    coarse = torch.rand(SIZE, device="tpu").cpu().double()
    assert abs(draw(coarse + 2.0**-25).mean() - 0.25) < 0.02  # A quarter of the step between two float32 draws.


def test_rounding_never_reaches_the_end_of_the_range():
    assert torch.rand(SIZE, dtype=torch.bfloat16, device="tpu").max() < 1


def test_gradients_of_gamma_and_beta_draws():
    """A draw keeps its quantile as a parameter moves. The CPU's own gradients are fits, up to 3% off."""
    shapes = torch.tensor([0.3, 1.0, 4.0, 30.0], dtype=torch.float64)
    x, a, b = torch.meshgrid(shapes.new_tensor([0.05, 0.3, 0.6, 0.9]), shapes, shapes, indexing="ij")
    step = 1e-5

    def slope(family, draw, *others):
        below, above = (family(a + change, *others) for change in (-step, step))
        rise = np.where(above.cdf(draw) < 0.5, above.cdf(draw) - below.cdf(draw), below.sf(draw) - above.sf(draw))
        return torch.from_numpy(-rise / (2 * step) / family(a, *others).pdf(draw))

    expected = slope(stats.gamma, a * (x + 0.5)).float(), (slope(stats.beta, x, b) / (1 - x)).float()
    x, a, b = (part.float().to("tpu") for part in (x, a, b))
    actual = torch._standard_gamma_grad(a, a * (x + 0.5)), torch._dirichlet_grad(x, a, a + b)
    assert_close(actual, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("uniform_", (2, 3), (3, 2)),
        ("random_", (2, 3), (3, 3)),
        ("random_", (2**10,), (2**30,)),
        ("normal_", (0, 2), (0, -2)),
        ("log_normal_", (0, 2), (0, 0)),
        ("cauchy_", (0, 2), (0, 0)),
        ("exponential_", (2,), (0,)),
        ("geometric_", (0.5,), (1,)),
        ("bernoulli_", (0.5,), (1.5,)),
    ],
)
def test_bad_parameters_raise_at_the_call_even_after_good_ones(name, good, bad):
    for device in ("cpu", "tpu"):
        fill = getattr(torch.empty(3, dtype=torch.float16, device=device), name)
        fill(*good)
        with pytest.raises(RuntimeError):
            fill(*bad)
