"""Random chains of arithmetic on extreme values. Each must give the CPU's result, however it is fused.

Hypothesis draws a batch of programs, which run in one launch. Run it with an empty XLA_FLAGS, as Bazel does: only with
its optimiser on does LLVM fuse a product with a sum.
"""

import contextlib
import math
import os

import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from torch.nn.functional import pad, silu

from tests.support.parity import to_device

PROGRAMS = int(os.environ.get("RANDOM_PROGRAMS", "100")) // int(os.environ.get("TEST_TOTAL_SHARDS", "1"))
SEED = int(os.environ.get("TEST_SHARD_INDEX", "0"))
BATCH = 50
NARROW, WIDE = (2, 3), (2, 512)  # LLVM makes scalar code of one, and a vectorised loop of the other.
DTYPES = [torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64]
NUMBERS = [0, 1, -1, 2, 3, 41, 3 * 2**22, 0.0, -0.0, 1.0, 0.5, 1.3, -0.1, 1e-4, 6e4, 1e-25, 1e25, 3e38, math.inf]
EXTREMES = [0.0, -0.0, 1.0, -1.0, 41.0, 100.0, -200.0, math.inf, -math.inf, math.nan]


# Each takes the chain's last value, an earlier one and a number. IEEE 754 fixes these results to the bit.
LINEAR = {
    "x + y": lambda x, y, n: x + y,
    "y - x": lambda x, y, n: y - x,
    "-x": lambda x, y, n: -x,
    "x.flip(0)": lambda x, y, n: x.flip(0),
    "x.t().contiguous().t()": lambda x, y, n: x.t().contiguous().t(),
    "x[:1].expand": lambda x, y, n: x[:1].expand_as(x),
    "x[:, :1].expand": lambda x, y, n: x[:, :1].expand_as(x),
    "cat": lambda x, y, n: torch.cat([x[:1], y[1:]]),
    "full": lambda x, y, n: torch.full_like(x, n),
    "x + full": lambda x, y, n: x + torch.full_like(x, n),
    "x + zeros": lambda x, y, n: x + torch.zeros_like(x),
}
ROUNDED = LINEAR | {
    "x * y": lambda x, y, n: x * y,
    "x * x": lambda x, y, n: x * x,
    "x / y": lambda x, y, n: x / y,
    "y / x": lambda x, y, n: y / x,
    "x + n": lambda x, y, n: x + n,
    "x - n": lambda x, y, n: x - n,
    "x * n": lambda x, y, n: x * n,
    "x / n": lambda x, y, n: x / n,
    "x * full": lambda x, y, n: x * torch.full_like(x, n),
    "x / full": lambda x, y, n: x / torch.full_like(x, n),
    "x * ones": lambda x, y, n: x * torch.ones_like(x),
    "x * row": lambda x, y, n: x * y[0],
    "x / row": lambda x, y, n: x / y[0],
    "x / column": lambda x, y, n: x / y[:, :1],
    "x * float32 element": lambda x, y, n: x * (y[0, 0].float() * 1.3),
    "x / element": lambda x, y, n: x / y[1, 1],
    "x * n - y * n": lambda x, y, n: x * n - y * n,
    "x * (y > 0)": lambda x, y, n: x * (y > 0),
    "y + (x >= 0)": lambda x, y, n: y + (x >= 0),
    "where": lambda x, y, n: torch.where(y < x, x, y),
    "x.abs()": lambda x, y, n: x.abs(),
    "x.floor()": lambda x, y, n: x.floor(),
    "x.reciprocal()": lambda x, y, n: x.reciprocal(),
    "x ** 2": lambda x, y, n: x**2,
    "through bfloat16": lambda x, y, n: x.bfloat16().to(x.dtype),
    "through float64": lambda x, y, n: x.double().to(x.dtype),
    "maximum": lambda x, y, n: torch.maximum(x, y).abs(),  # Either of two zeros is their maximum.
}
# These may differ from the CPU's in the last bits, but not between one program and another.
COMPLEX_FUNCTIONS = {"x * z": torch.mul, "x * conj(x)": lambda x, y: x * x.conj()}
FUNCTIONS = {
    name: lambda x, y, name=name: getattr(torch, name)(x)
    for name in ["exp", "log", "sqrt", "rsqrt", "expm1", "log1p", "tanh", "sigmoid", "sin", "atan"]
} | {
    "x ** y": torch.pow,
    "x ** 1.3": lambda x, y: x**1.3,
    "2 ** x": lambda x, y: 2**x,
    "erf": lambda x, y: x.clamp(-3.7, 3.7).erf(),  # XLA:CPU has two of these, which reach 1 at 3.74 and at 3.83.
    "atan2": torch.atan2,
    "silu": lambda x, y: silu(x),
}
ALL_FUNCTIONS = FUNCTIONS | COMPLEX_FUNCTIONS


def draw_tensor(random, shape, dtype):
    """Ordinary values, values of any size that the dtype holds, and special ones."""
    if dtype.is_complex:
        return torch.complex(draw_tensor(random, shape, torch.float32), draw_tensor(random, shape, torch.float32))
    generator = torch.Generator().manual_seed(random.getrandbits(32))
    kind, size, choice = torch.rand(3, *shape, dtype=torch.float64, generator=generator)
    x = torch.randn(shape, dtype=torch.float64, generator=generator)
    x = torch.where(kind < 0.3, x * torch.finfo(dtype).max ** (2 * size - 1), x)
    x = torch.where(kind > 0.85, torch.tensor(EXTREMES)[(choice * len(EXTREMES)).long()], x).to(dtype)
    return torch.where(x.abs() < torch.finfo(dtype).tiny, x * 0, x)


def draw_program(random, shape, dtype):
    """Two inputs, and steps: an op's name, the position of its second operand among the values so far, and a number."""
    exact, functions = (LINEAR, COMPLEX_FUNCTIONS) if dtype.is_complex else (ROUNDED, FUNCTIONS)
    numbers = [n for n in NUMBERS if abs(n) <= torch.finfo(dtype).max or n == math.inf]
    steps = [
        (random.choice(list(random.choice([exact] * 3 + [functions]))), random.randrange(2 + i), random.choice(numbers))
        for i in range(random.randint(2, 8))
    ]
    return [draw_tensor(random, shape, dtype), draw_tensor(random, shape, dtype)], steps


def run(inputs, steps, call=lambda name, x, y: ALL_FUNCTIONS[name](x, y)):
    values = list(inputs)
    for name, other, n in steps:
        x, y = values[-1], values[other]
        values.append(ROUNDED[name](x, y, n) if name in ROUNDED else call(name, x, y))
    return values[-1]


@contextlib.contextmanager
def flushing_subnormals(flush):
    torch.set_flush_denormal(flush)
    try:
        yield
    finally:
        torch.set_flush_denormal(not flush)


@flushing_subnormals(False)  # The CPU's functions need subnormals for their own steps.
def call_alone(name, x, y):
    """A function's result from a program of its own on the device, once that is found to be near the CPU's."""
    shape = x.shape
    x, y = (pad(value.flatten(), (0, math.prod(WIDE) - value.numel())) for value in (x, y))
    actual, expected = ALL_FUNCTIONS[name](x.to("tpu"), y.to("tpu")).cpu(), ALL_FUNCTIONS[name](x, y)
    limits = torch.finfo(x.dtype)
    if x.is_complex():  # The CPU fuses some of these products with their sums, which moves where they overflow.
        good = ((actual - expected).abs() <= 4 * limits.eps * expected.abs() + 4 * limits.tiny) | ~(
            x.abs() * torch.maximum(x.abs(), y.abs()) < limits.max
        )
    else:
        ulps = 1 if limits.bits == 16 else 16
        true = ALL_FUNCTIONS[name](x.double(), y.double()).to(x.dtype)  # The CPU's erf of a small bfloat16 is coarse.
        near = [
            torch.isclose(actual.double(), value.double(), ulps * limits.eps, 4 * limits.tiny, equal_nan=True)
            for value in (expected, true)
        ]
        good = near[0] | near[1]
    assert good.all(), f"{name} of {x[~good]} and {y[~good]} is {actual[~good]}, not {expected[~good]}"
    return actual[: shape.numel()].view(shape)


def check(actual, inputs, steps, owned):
    with flushing_subnormals(True):  # As XLA does.
        actual, expected = actual[owned], run(inputs, steps, call_alone)[owned]
    assert actual.dtype == expected.dtype
    if actual.is_complex():
        actual, expected = (torch.view_as_real(x) + 0 for x in (actual, expected))
    good = ((actual == expected) & (actual.signbit() == expected.signbit())) | (actual.isnan() & expected.isnan())
    assert good.all(), f"{steps} in {actual.dtype}: {actual[~good][:4].tolist()}, not {expected[~good][:4].tolist()}"


def check_batch(random, wrap):
    """Each loop takes XLA long to compile, so a group of programs shares one result. Each owns some of its elements."""
    shape, group_size = random.choice([(WIDE, 10)] * 7 + [(NARROW, 2)])
    dtypes = random.choices(DTYPES, k=BATCH // group_size)
    groups = [[draw_program(random, shape, dtype) for _ in range(group_size)] for dtype in dtypes]
    owners = torch.arange(math.prod(shape)).view(shape) % group_size
    chains = [[steps for _, steps in group] for group in groups]

    def run_group(inputs, chains, owners):
        result = run(inputs[0], chains[0])
        for i in range(1, group_size):
            result = torch.where(owners == i, run(inputs[i], chains[i]), result)
        return result

    run_all = wrap(lambda inputs, owners: [run_group(inputs[i], chains[i], owners) for i in range(len(chains))])
    results = run_all([[to_device(inputs, "tpu") for inputs, _ in group] for group in groups], owners.to("tpu"))
    for actual, group in zip(to_device(results, "cpu"), groups, strict=True):
        for i, (inputs, steps) in enumerate(group):
            check(actual, inputs, steps, owners == i)


def batches(share):
    """A failure names its one short chain, so there is nothing to shrink."""
    return settings(
        max_examples=math.ceil(PROGRAMS * share / BATCH),
        phases=[Phase.generate],
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


@seed(SEED)
@batches(0.9)
@given(st.randoms(use_true_random=True))
def test_random_arithmetic_matches_the_cpu(random):
    check_batch(random, lambda function: function)


@seed(SEED + 1000)
@batches(0.1)
@given(st.randoms(use_true_random=True))
def test_compiled_random_arithmetic_matches_the_cpu(random):
    torch.compiler.reset()
    check_batch(random, lambda function: torch.compile(function, backend="tpu", fullgraph=True, dynamic=False))
