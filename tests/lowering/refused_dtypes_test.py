"""A dtype that the CPU refuses raises the same error. tests/opinfo/dtypes_test.py sweeps every op for these."""

import pytest
import torch
import torch.nn.functional as F

import torch_tpu  # noqa: F401

CALLS = {
    "cumsum to bool": lambda x: x.cumsum(0, dtype=torch.bool),
    "cumsum_ of bool": lambda x: x.bool().cumsum_(0),
    "cumprod into bool": lambda x: torch.cumprod(x.bool(), 0, out=x.bool()),
    **{
        f"nll_loss of {rank} dimensions for {dtype}": lambda x, rank=rank, dtype=dtype: F.nll_loss(
            x.new_zeros([2] * rank), x.new_zeros([2] * (rank - 1), dtype=dtype)
        )
        for rank in (1, 2, 3, 4)
        for dtype in (torch.float32, torch.int32, torch.bool)
    },
    "nll_loss with a float64 weight": lambda x: F.nll_loss(x, x[0].long(), x[0].double()),
    "a product of bools": lambda x: x.bool() @ x.bool(),
    "an order of complex numbers": lambda x: x.cfloat() < 1,
    "an activation of integers": lambda x: F.hardswish(x.long()),
    "an activation of integers in place": lambda x: F.hardsigmoid(x.long(), inplace=True),
    "resizing integers": lambda x: F.interpolate(x.long()[None], 4),
    "the variance of integers": lambda x: x.long().var(),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_call_raises_as_on_the_cpu(name):
    with pytest.raises(RuntimeError) as expected:
        CALLS[name](torch.ones(2, 2))
    with pytest.raises(expected.type):
        CALLS[name](torch.ones(2, 2, device="tpu"))
