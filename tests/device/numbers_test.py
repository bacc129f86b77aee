"""The kinds of silent difference from the CPU that lazy, 32-bit backends are known for."""

import pytest
import torch
from torch import nn

from tests.support.parity import assert_matches_cpu

pytestmark = pytest.mark.usefixtures("eager_mode")
EXACT = {"atol": 0, "rtol": 0}


def test_64_bit_tensors_and_numbers_keep_every_bit():
    def program(whole, real):
        far = torch.arange(2**60, 2**60 + 3, device=whole.device)
        return whole - (2**55 + 1), far + whole, whole == 2**55, real * (1 + 2**-40), (real + 0.25).long(), real.sum()

    real = torch.tensor([2.0**30 + 1, 2**-20], dtype=torch.float64)
    assert_matches_cpu(program, torch.tensor([2**55 + 1, -(2**45), 3]), real, **EXACT)


def test_numbers_and_0d_tensors_do_not_widen_a_tensor_of_their_own_kind():
    def program(half, byte):
        double = torch.tensor(3.0, dtype=torch.float64)
        mixed = half * double, half * double.to(half.device), half + byte, half + half.half()
        return mixed, byte * 2, byte * 0.5, byte - byte.to(torch.int8), byte.sum(), (byte > 9) + 1

    assert_matches_cpu(program, torch.tensor([1.5, -2.0]).bfloat16(), torch.tensor([7, 250]).byte(), **EXACT)


def test_the_default_dtype_is_part_of_a_signature():
    x = torch.arange(3)
    for dtype in (torch.float64, torch.float32):
        torch.set_default_dtype(dtype)
        assert_matches_cpu(lambda x: x / 3, x)


def test_tensors_with_no_elements():
    def program(x):
        none = x[:0]
        return none.sum(0), none.prod(0), none.mean(), none.t() @ none, torch.cat([none, x]), x[x > 99], none.exp_()

    assert_matches_cpu(program, torch.ones(2, 3))


def test_a_repeated_index_adds_up_only_where_asked():
    def program(x, index):
        once, summed = x.clone(), x.index_put((index,), x[:1], accumulate=True)
        once[index] += 1
        return once.detach(), summed, x[index]

    assert_matches_cpu(program, torch.arange(1.0, 5.0, requires_grad=True), torch.tensor([1, -3, 1, 3]))


def test_running_statistics_build_up_and_serve_in_eval_mode():
    def program(x):
        norm = nn.BatchNorm1d(2).to(x.device)
        for scale in (1.0, 3.0):
            norm(x.detach() * scale)
        return norm.eval()(x), norm.running_var, norm.num_batches_tracked

    assert_matches_cpu(program, torch.arange(8.0).view(4, 2).requires_grad_())
