"""Ops whose plain form would store far more than their arguments, or compile in time that outgrows them."""

import re

import pytest
import torch
import torch.nn.functional as F

from tests.support.parity import assert_matches_cpu
from tests.support.temporaries import lowered, memory, record, with_gradients
from torch_tpu.lowering.context import Target

REDUCTIONS = {
    "sum": lambda x: x.sum(-1),
    "sum of the windows": lambda x: x.sum(1, keepdim=True, dtype=torch.float64),
    "mean of all": lambda x: x.mean(),
    "norm": lambda x: torch.linalg.vector_norm(x, 3, (1, 2), dtype=torch.float64),
    "max": lambda x: x.max(-1),
    "aminmax": lambda x: x.aminmax(dim=2, keepdim=True),
    "std_mean": lambda x: torch.std_mean(x, -1, correction=0),
    "any": lambda x: x.any(),
}


def data(*shape):
    return torch.randint(-99, 99, shape, generator=torch.Generator().manual_seed(0)) / 8


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_reduction_over_windows_matches_the_cpu_and_stores_few_of_them(name):
    def program(x, size):
        return REDUCTIONS[name](x[:, 3:].unfold(1, size, 2))

    assert_matches_cpu(lambda x: program(x, 500), data(2, 5001))
    assert memory(record(program, torch.empty(4, 70_000), 2048))[0] < 64 << 20


def test_partial_sums_of_windows_are_not_rounded():
    assert_matches_cpu(lambda x: x.unfold(0, 1001, 1).sum(), data(4000).bfloat16(), rtol=0, atol=0)


@pytest.mark.parametrize(("size", "step"), [(3, 1), (20, 1), (35, 2), (2, 5), (7, 3), (4, 99)])
def test_the_gradient_of_unfold(size, step):
    def program(x):
        return [x.unfold(1, size, step), *(x.unfold(1, size, step).sum(dim) for dim in (0, 1, 3))]

    assert_matches_cpu(program, data(2, 40, 3).requires_grad_())


@pytest.mark.parametrize("p", [1, 3, torch.inf])
def test_distances_in_blocks(p):
    def program(a, b):
        return torch.cdist(a, b, p), F.pdist(a, p)

    leaves = data(150, 100).double().requires_grad_(), data(2, 80, 100).double().mul(0.7).requires_grad_()
    assert_matches_cpu(program, *leaves)


def test_bilinear_in_blocks():
    leaves = [data(*shape).double().requires_grad_() for shape in ((3000, 30), (3000, 31), (32, 30, 31))]
    assert_matches_cpu(F.bilinear, *leaves)


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_embedding_bag_in_blocks(mode):
    def program(weight, rows, factors):
        return F.embedding_bag(rows, weight, mode=mode, per_sample_weights=factors, padding_idx=3)

    factors = data(7, 700).double().requires_grad_() if mode == "sum" else None
    assert_matches_cpu(program, data(100, 1000).double().requires_grad_(), (data(7, 700) * 8).long().abs(), factors)


def test_multilabel_margin_loss_in_blocks():
    x, labels = data(3, 1000).double().requires_grad_(), (data(3, 1000) * 8).long().abs() - 1
    assert_matches_cpu(F.multilabel_margin_loss, x, labels)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: torch.cdist(x, x, 1), (1024, 256)),
        (lambda x: F.pdist(x, 3), (1024, 256)),
        (lambda x: F.bilinear(x, x, x[:128, :, None] * x[0]), (16384, 128)),
        (lambda x: F.multilabel_margin_loss(x, x.long()), (16, 4096)),
        (lambda x: F.embedding_bag(x.long(), x, mode="sum", per_sample_weights=x), (1024, 512)),
        (lambda x: x.unfold(1, 2048, 1).sum(-1), (4, 33_000)),
    ],
)
def test_gradients_store_no_gigabyte(function, shape):
    assert memory(record(with_gradients(function), torch.empty(shape)))[0] < 128 << 20


def widest_concatenation(program, *arguments):
    text = lowered(record(program, *arguments), Target("cpu")).as_text()
    return max((operands.count("%") for operands in re.findall(r"stablehlo.concatenate (.*), dim", text)), default=0)


def test_many_tensors_are_joined_in_groups():
    parts = [*data(70, 2, 3).unbind(), torch.ones(2, 1, dtype=torch.float64), torch.empty(0)]
    assert_matches_cpu(lambda *parts: torch.cat(parts, -1), *parts)
    assert widest_concatenation(lambda *parts: torch.stack(parts), *[torch.empty(3)] * 600) <= 64


def test_evenly_spaced_views_are_joined_as_one():
    def program(x):
        mixed = [*x.split(2, 1), x[:, :3], *[x[:, 5:6]] * 9, *(x[:, i : i + 4] for i in range(10))]
        return torch.stack(x.unbind(1)[::-1], -1), torch.cat(mixed, 1)

    assert_matches_cpu(program, data(2, 41, 3))
    assert widest_concatenation(with_gradients(lambda x: torch.stack(x.unbind(1))), torch.empty(3, 100)) <= 1


@pytest.mark.parametrize("device", ["cpu", "tpu"])
def test_a_long_list_with_one_wrong_shape_raises(device):
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        torch.cat([torch.empty(1, 2 + (i == 35), device=device) for i in range(40)])
