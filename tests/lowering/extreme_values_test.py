"""What OpInfo's samples leave out: NaN, infinities, ties, and results that must be exact."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support.parity import assert_close, assert_matches_cpu
from tests.support.versions import TORCH, since

EXTREMES = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 88.0, 1e20, -1e20])
UNARY = """abs acos acosh angle asin asinh atan atanh ceil cosh erf erfc erfinv exp exp2 expm1 floor frac frexp log
log10 log1p log2 logit nan_to_num neg reciprocal round rsqrt sigmoid sign signbit sinh sqrt square tanh trunc"""
BINARY = """add atan2 copysign div eq floor_divide fmax fmin fmod ge heaviside hypot logaddexp logaddexp2 maximum
minimum mul nextafter pow remainder xlogy"""
ROWS = torch.tensor(
    [
        [2.0, math.nan, 1.0, -math.nan, 2.0],
        [1.0, math.inf, -math.inf, 1.0, math.inf],
        [0.0, -0.0, 3.0, 3.0, 0.0],
        [-math.inf] * 5,
        [math.nan] * 5,
    ]
)


def assert_equals_cpu(program, *arguments):
    assert_matches_cpu(program, *arguments, rtol=0, atol=0)


def test_unary_functions_of_extremes():
    assert_matches_cpu(lambda x: {name: getattr(torch, name)(x) for name in UNARY.split()}, EXTREMES)


def test_binary_functions_of_extremes():
    assert_matches_cpu(lambda x: {name: getattr(torch, name)(x[:, None], x) for name in BINARY.split()}, EXTREMES)


def test_reductions_and_scans_of_nan_infinity_and_ties():
    names = "amax argmax argmin cummax cummin cumprod cumsum logcumsumexp logsumexp max median min nanmean nansum var"
    assert_matches_cpu(lambda x: {name: getattr(torch, name)(x, 1) for name in names.split()}, ROWS)


def test_nan_is_the_greatest_and_ties_keep_their_order():
    def program(x):
        sorts = [x.sort(stable=True, descending=descending) for descending in (False, True)]
        tops = [x.topk(3, largest=largest).values for largest in (False, True)]
        places = [torch.searchsorted(x[1].sort().values, x, right=right) for right in (False, True)]
        return sorts, tops, places, x.nanmedian(1), x.kthvalue(4).values, x.unique(return_counts=True)

    assert_equals_cpu(program, ROWS)


def test_scatters_keep_nan():
    def program(x, index):
        return [x[2].scatter_reduce(0, index, x[0], reduce) for reduce in ("amax", "amin", "sum", "prod", "mean")]

    assert_matches_cpu(program, ROWS, torch.tensor([0, 0, 1, 4, 4]))


def test_powers_of_the_base_are_exact():
    def program(n, tens):
        return n.exp2(), n.exp2().log2(), tens.log10(), torch.ldexp(n, n.int())

    assert_equals_cpu(program, torch.arange(-100.0, 100), 10 ** torch.arange(10.0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_ldexp_by_powers_that_are_out_of_range(dtype):
    def program(x, n):
        return x.ldexp(n), x.ldexp(n[1]), x.expand(6, -1).clone().ldexp_(n), x[3].ldexp(n), x.ldexp(n.sign().float())

    x = torch.tensor([2.0**-100, 0, -(2.0**100), 3, torch.inf, torch.nan]).to(dtype)
    assert_equals_cpu(program, x, torch.tensor([[200], [-200], [2], [-1], [5000], [-5000]]))


def test_division_by_a_whole_number_is_exact():
    def program(x):
        return (
            x / 41,
            x / x[1],
            x // 41,
            x.div(41, rounding_mode="trunc"),
            (x / 7).round(decimals=2),
            x[:, None].expand(-1, 41).mean(1),
        )

    assert_equals_cpu(program, torch.arange(50.0) * 41)


def test_equal_elements_have_no_variance():
    assert_equals_cpu(lambda x: x.var(1), torch.linspace(0.1, 1000.7, 20)[:, None].repeat(1, 37))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_integers_at_their_limits(dtype):
    limits = torch.iinfo(dtype)
    x = torch.tensor([limits.min + 1, limits.max, -1, 0, 1, 7, 8, 63, 64], dtype=dtype)

    def program(x):
        column = x[:, None]
        return column << x, column >> x, column.gcd(x), column * x, x.sort(), x.cumsum(0), x.topk(3, largest=False)

    assert_equals_cpu(program, x)


CLAMPS = {
    "clamp": lambda x, n: x.clamp(0, n),
    "clamp_min": lambda x, n: x.clamp_min(-n),
    "clamp_max_": lambda x, n: x.clone().clamp_max_(n),
    "hardtanh": lambda x, n: F.hardtanh(x, 0, n),
}
TAKE_A_NUMBER = (CLAMPS if TORCH < (2, 15) else {}) | {
    "pow": lambda x, n: x.pow(n),
    "pad": lambda x, n: F.pad(x, (1, 0), value=n),
    "scatter": lambda x, n: x.scatter(0, torch.tensor([1], device=x.device), n),
}


@pytest.mark.parametrize("program", TAKE_A_NUMBER.values(), ids=list(TAKE_A_NUMBER))
def test_number_that_would_wrap_in_an_integer_dtype_is_refused(program):
    x = torch.tensor([1, -5, 100], dtype=torch.int8)
    assert_equals_cpu(program, x, 100)
    for device in "cpu", "tpu":
        with pytest.raises(RuntimeError, match="without overflow"):
            program(x.to(device), 200)


@since("2.15")
@pytest.mark.parametrize("program", CLAMPS.values(), ids=list(CLAMPS))
@pytest.mark.parametrize(("dtype", "bound"), [(torch.int8, 200), (torch.uint8, 300), (torch.int32, 2**40)])
def test_bound_beyond_an_integer_dtype_clamps_nothing(program, dtype, bound):
    assert_equals_cpu(program, torch.tensor([1, -5, 100]).to(dtype), bound)


def test_large_number_is_taken_where_the_result_is_wider_or_does_not_hold_it():
    def program(x, flags):
        return x.clamp(0.5, 200), flags.clamp(max=200), F.pad(x, (-1, 0), value=200), x.scatter(0, x[:0].long(), 200)

    assert_equals_cpu(program, torch.tensor([1, -5, 100], dtype=torch.int8), torch.tensor([True, False]))


@pytest.mark.parametrize("name", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"])
def test_float8_casts(name):
    dtype = getattr(torch, f"float8_{name}")
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    values = codes.float()
    values = values[~(values.abs() < 2**-120) | (values == 0)]  # XLA takes a subnormal float32 for 0.
    between = torch.cat([values, (values[1:] + values[:-1]) / 2, values * 1.01, values * 0.99, EXTREMES])
    assert_equals_cpu(lambda x, y: (x.to(dtype).float(), y.float()), between, values.to(dtype))


def test_float8_can_be_moved_about():
    def program(x, index):
        return torch.cat([x, x.t()])[index].float()

    assert_equals_cpu(program, torch.arange(9.0).view(3, 3).to(torch.float8_e4m3fn), torch.tensor([5, 0]))


def test_histc_counts_integers_as_a_gpu_does():
    experts = torch.tensor([3, 0, 3, 7, 1])
    assert_close(torch.histc(experts.to("tpu"), bins=8, min=0, max=7), experts.bincount())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_frexp_splits_subnormal_numbers(dtype):
    limits = torch.finfo(dtype)
    x = torch.tensor([limits.eps, 7 * limits.eps, -0.75, 1, 0, -0.0], dtype=dtype) * limits.tiny
    x = torch.cat([x, torch.tensor([limits.max, -3, torch.inf], dtype=dtype)])
    assert [part.tolist() for part in x.to("tpu").frexp()] == [part.tolist() for part in x.frexp()]
