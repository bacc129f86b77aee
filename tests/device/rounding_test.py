"""Fusing does not change where a value is rounded: each rewrite that XLA or LLVM would make, by name.

Run it with an empty XLA_FLAGS, as Bazel does: only with its optimiser on does LLVM fuse a product with a sum.
"""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support.parity import assert_close, assert_matches_cpu, to_device


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def scattered(x, y):
    return x.index_add(0, torch.arange(2, device=x.device), -x[:2]) + y


def carried_through_a_loop(x):
    def step(i, product, total):
        return i + 1, x * 1.3, product - x * 1.3

    start = torch.zeros((), dtype=torch.int64, device=x.device), x * 1.3, x.clone()
    return torch._higher_order_ops.while_loop(lambda i, *_: i < 1, step, start)[2]


# Each takes ordinary values, values near 1e30, and special ones. Its result is the CPU's to the bit.
EXACT = {
    "product and difference": lambda x, big, special: x * 1.3 - x * 1.3,
    "product, views and difference": lambda x, big, special: -(x * 1.3).t().abs() + (x * 1.3).abs().t(),
    "product and short sum": lambda x, big, special: (torch.stack([x, -x]) * 1.3).sum(0),
    "outer product and difference": lambda x, big, special: x[:, :1] @ x[:1] - x[:, :1] * x[:1],
    "common factor": lambda x, big, special: big * 1e8 * 0.25 + big.abs() * 2e8 * 0.25,
    "sum of constants": lambda x, big, special: (x + 2**23) - 2**23,
    "product of constants": lambda x, big, special: big * 1e-25 * 1e-25,
    "constant and row": lambda x, big, special: big * 1e20 * (1 / big[0]),
    "quotient of quotient": lambda x, big, special: big / big.flip(0) / big,
    "quotient by quotient": lambda x, big, special: big / (big / big.flip(0)),
    "quotient by constant": lambda x, big, special: x / 41,
    "quotient by row": lambda x, big, special: x / x[0],
    "quotient of two broadcasts": lambda x, big, special: torch.full_like(x, 41) / x[:, :1],
    "root of square": lambda x, big, special: (big * big).sqrt(),
    "zeros": lambda x, big, special: 1 / (special + torch.zeros_like(special)),
    "product with mask": lambda x, big, special: special * (x > 0),
    "sign of absolute value": lambda x, big, special: special.abs() >= 0,
    "scatter and sum": lambda x, big, special: scattered(big, x),
    "narrow and widen": lambda x, big, special: x.bfloat16().float() + big.half().float(),
    "complex product": lambda x, big, special: (torch.complex(x, x.flip(0)) * torch.complex(x, -x.flip(0))).imag,
    "complex sum and difference": lambda x, big, special: (x + big.cfloat()) - big.cfloat(),
}
# XLA's shortcuts would make these finite where they are not, or the reverse.
SATURATING = {
    "log of exp": lambda x: x.exp().log(),
    "product of exps": lambda x: x.exp() * (-x).exp(),
    "quotient of exps": lambda x: x.exp() / x.exp(),
    "log of power": lambda x: (x**41.0).log(),
    "power of exp": lambda x: x.exp() ** 0.1,
    "square of root": lambda x: x.sqrt() * x.sqrt(),
}


def results(table, *arguments):
    # With its own copy of the inputs, one case cannot share a product with another, which would keep it unfused.
    return {name: function(*(x[i] for x in arguments)) for i, (name, function) in enumerate(table.items())}


@pytest.mark.parametrize("wrap", [lambda f: f, torch.compile(backend="tpu")], ids=["eager", "compiled"])
def test_no_rewrite_changes_a_result(wrap):
    count = len(EXACT)
    special = torch.tensor([-0.0, math.inf, math.nan, -1.0]).repeat(count, 4, 4)
    arguments = noise(count, 4, 16), noise(count, 4, 16, seed=1) * 1e30, special
    powers = torch.tensor([-200.0, -1.0, 2.0, 200.0]).repeat(len(SATURATING), 1)

    def program(arguments, powers):
        return results(EXACT, *arguments), results(SATURATING, powers)

    exact, saturating = wrap(program)(*to_device((arguments, powers), "tpu"))
    expected = program(arguments, powers)
    assert_close(exact, expected[0], rtol=0, atol=0)
    assert_close(saturating, expected[1])


def test_product_is_rounded_inside_a_loop():
    assert not carried_through_a_loop(noise(64).to("tpu")).any()


def test_softmax_and_attention_of_large_scores():
    def program(query, key, value):
        scores = query @ key.mT * 1.3
        attended = F.scaled_dot_product_attention(query, key, value, scale=1.3)
        return scores.softmax(-1), (scores / 0.7).log_softmax(-1).amax(-1), attended

    assert_matches_cpu(program, noise(2, 2, 16, 8) * 1e5, noise(2, 2, 16, 8, seed=1) * 1e5, noise(2, 2, 16, 8, seed=2))


def test_attention_of_large_scores_has_finite_gradients():
    inputs = [(noise(2, 2, 16, 8, seed=i) * 1e5).to("tpu").requires_grad_() for i in range(3)]
    gradients = torch.autograd.grad(F.scaled_dot_product_attention(*inputs, scale=1.3).sum(), inputs)
    assert all(gradient.isfinite().all() for gradient in to_device(gradients, "cpu"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_numbers_are_rounded_where_the_cpu_rounds_them(dtype):
    def program(x, scale):
        sums = x + 1.3, 1.3 - x, x.sub(x.flip(0), alpha=1.3)
        return sums, x * 1.3, x / 8 * scale, x / scale, (-x.abs()) ** 1.0001

    assert_matches_cpu(program, noise(64).to(dtype), torch.tensor(70001.0), rtol=0, atol=0)


def test_silu_is_not_zero_where_only_the_sigmoid_underflows():
    assert_matches_cpu(F.silu, torch.tensor([-88.0, -87.5]), rtol=1e-5, atol=0)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_and_its_gradient_in_the_tails(approximate):
    x = torch.tensor([-1e10, -30, -3, -0.5, 0, 1e-20, 2, 30, 1e10], requires_grad=True)
    assert_matches_cpu(lambda x: F.gelu(x, approximate=approximate), x)


def test_fused_adam_without_momentum_forgets_a_large_gradient():
    def program(x):
        optimizer = torch.optim.Adam([x], betas=(0.0, 1e-9), fused=True)
        for size in (1e12, 1.0):
            x.grad = torch.full_like(x, size)
            optimizer.step()
        return optimizer.state[x]["exp_avg"], optimizer.state[x]["exp_avg_sq"]

    assert_matches_cpu(program, torch.ones(32))
