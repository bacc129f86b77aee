"""A Python float that changes from step to step compiles nothing."""

import torch

from tests.support.counting import counting
from tests.support.parity import assert_close, assert_matches_cpu

BINARY = """add sub mul div floor_divide remainder fmod pow float_power copysign xlogy clamp_min clamp_max
eq ne lt le gt ge"""


def step(x, index, number):
    device, y = x.device, x.flip(0)
    results = {name: getattr(torch, name)(x, number) for name in BINARY.split()}
    results["reflected"] = number - x, number / x, number**x
    results["scaled"] = x.add(y, alpha=number), x.addcmul(x, y, value=number), x.addcdiv(x, y, value=number)
    results["bounded"] = x.clamp(number, 2 * number), x.lerp(y, number), x.logit(number), x.isclose(y, atol=number)
    results["made"] = (
        torch.full((3,), number, device=device),
        torch.linspace(number, 3, 5, device=device),
        torch.logspace(number, 1, 5, device=device),
        torch.arange(number, number + 2.5, device=device),
    )
    results["filled"] = (
        x.masked_fill(x > 1, number),
        torch.where(x > 1, x, number),
        x.index_fill(0, index, number),
        x.scatter(0, index, number),
        x.index_add(0, index, y[:2], alpha=number),
        (x - 1).log().nan_to_num(number),
        torch.nn.functional.pad(x, (1, 1), value=number),
    )
    results["searched"] = torch.searchsorted(x, number), torch.histc(x, 3, number, 5)
    y[x > 1] = number
    torch._foreach_mul_([y], number)
    return results, y


def test_arithmetic_comparisons_and_fills():
    inputs = torch.tensor([0.25, 0.75, 1.5, 4.0]), torch.tensor([3, 0])
    on_device = [x.to("tpu") for x in inputs]
    assert_close(step(*on_device, 0.3), step(*inputs, 0.3))
    with counting() as counts:
        results = step(*on_device, 0.41)
    assert counts["compiles"] == 0
    assert_close(results, step(*inputs, 0.41))


def test_parameters_of_distributions():
    def draw(number):
        names = "bernoulli_", "exponential_", "geometric_", "cauchy_", "normal_", "log_normal_", "uniform_"
        return [getattr(torch.empty(4, device="tpu"), name)(number) for name in names]

    compiles = []
    for number in (0.3, 0.41):
        with counting() as counts:
            draws = draw(number)
        compiles.append(counts["compiles"])
    assert compiles == [1, 0] and draws[-1].min() >= 0.41


def test_addcmul_broadcasts():
    assert_matches_cpu(torch.addcmul, torch.randn(3, 1, requires_grad=True), torch.randn(4), torch.randn(3, 4))
