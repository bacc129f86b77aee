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


def _everywhere(x, dtype):
    return torch.zeros(x.shape, dtype=dtype, device=x.device)


TAKING_A_NUMBER = {
    "fill_": lambda x, n: x.fill_(n),
    "fill_one_element": lambda x, n: x[0, :1].fill_(n),
    "full": lambda x, n: torch.full((3,), n, dtype=x.dtype, device=x.device),
    "masked_fill": lambda x, n: x.masked_fill(_everywhere(x, torch.bool), n),
    "index_fill_": lambda x, n: x.index_fill_(1, _everywhere(x[0], torch.int64), n),
    "scatter": lambda x, n: x.scatter(-1, _everywhere(x, torch.int64), n),
    "pad": lambda x, n: nn.functional.pad(x, (-2, 5), value=n),
    "operand": lambda x, n: (x * n, x == n),
    "alpha": lambda x, n: x.sub(x, alpha=n),
    "value": lambda x, n: x.addcmul(x, x, value=n),
    "clamp": lambda x, n: x.clamp(0, n),
    "threshold": lambda x, n: nn.functional.threshold(x, 0, n),
    "addmm": lambda x, n: x.addmm(x, x, beta=n),
    "arange": lambda x, n: torch.arange(0, n, n, dtype=x.dtype, device=x.device),
    "foreach": lambda x, n: torch._foreach_add_([x], [x], alpha=n),
}
# The first fits, so the others meet a signature that is already known.
AROUND_THE_LIMITS = {
    torch.float16: [2.0, 65504.0, 65505.0, -1e9, 70000, 1e39, float("inf")],
    torch.bfloat16: [2.0, 3.38e38, 3.39e38, 1e39],
    torch.float8_e4m3fn: [2.0, 448.0, 449.0],
    torch.int8: [2, 127, 128, -128, -129, float("nan")],
    torch.uint8: [2, 255, 256, -255, -256, -1.0],
    torch.uint16: [2, 65535, 65536],
    torch.uint32: [2, 2**32 - 1, 2**32],
    torch.int64: [2, 2**63 - 1, 2**63, 1e19],
}


def _raises(call, dtype, number, device):
    try:
        call(torch.ones(3, 3).to(dtype).to(device), number)
    except RuntimeError:
        return True
    return False


@pytest.mark.parametrize("eager_mode", ["DEFER_AND_FUSE"], indirect=True)
@pytest.mark.parametrize("call", TAKING_A_NUMBER.values(), ids=TAKING_A_NUMBER)
def test_a_number_overflows_exactly_where_it_does_on_the_cpu(call):
    cases = [
        (dtype, number)
        for dtype, numbers in AROUND_THE_LIMITS.items()
        for number in numbers
        if not _raises(call, dtype, numbers[0], "cpu")
    ]
    on_cpu, on_tpu = ([case for case in cases if _raises(call, *case, device)] for device in ("cpu", "tpu"))
    assert cases and on_tpu == on_cpu


@pytest.mark.parametrize("eager_mode", ["DEFER_AND_FUSE"], indirect=True)
def test_a_compiled_function_raises_for_a_number_that_overflows():
    hide = torch.compile(lambda x, number: x.masked_fill(x > 0, number))
    x = torch.ones(3, dtype=torch.float16, device="tpu")
    assert hide(x, -6e4).tolist() == [-6e4] * 3
    with pytest.raises(RuntimeError, match="without overflow"):
        hide(x, -1e9)


def test_trying_a_number_on_the_cpu_draws_nothing_there():
    state = torch.get_rng_state()
    torch.empty(3, dtype=torch.float16, device="tpu").cauchy_(1e6)
    assert torch.equal(torch.get_rng_state(), state)


def test_unsigned_numbers_and_comparisons():
    def program(wide, short):
        return torch.full_like(wide, 2**64 - 1), wide == 2**63, short == 65535

    wide, short = torch.tensor([1, 2**63], dtype=torch.uint64), torch.tensor([1, 65535], dtype=torch.uint16)
    assert_matches_cpu(program, wide, short, **EXACT)


def test_a_float32_range_that_passes_zero_keeps_its_digits():
    def program(x):
        device = x.device
        return (
            torch.arange(-1e4, 1, 0.1, device=device),
            torch.arange(3e38, -3e38, -1.1e38, device=device),
            torch.arange(-5, -2, 0.7, device=device),
            torch.logspace(0, 1e5, 5, base=1.0001, device=device),
        )

    assert_matches_cpu(program, torch.ones(1), atol=1e-7, rtol=1e-6)
