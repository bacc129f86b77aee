"""Pointwise ops that only integers have."""

import operator
from typing import Any

import jax.numpy as jnp
import torch

from torch_tpu.lowering.registry import Promotion, aten, rules


def _check_exact(*operands: Any) -> None:
    dtype = torch.result_type(operands[0], operands[-1])
    if dtype.is_floating_point or dtype.is_complex:
        raise NotImplementedError(f"Bitwise ops take integers or bools, but got {dtype}")


def _check_integer(a: Any, b: Any) -> None:
    dtype = torch.result_type(a, b)
    if dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
        raise NotImplementedError(f"Shifts, gcd and lcm take integers, but got {dtype}")


rules(
    {
        aten.bitwise_and: operator.and_,
        aten.bitwise_or: operator.or_,
        aten.bitwise_xor: operator.xor,
        aten.bitwise_not: operator.invert,
    },
    promote=Promotion.COMMON,
    check=_check_exact,
)
rules(
    {
        (aten.bitwise_left_shift, aten.__lshift__): operator.lshift,
        (aten.bitwise_right_shift, aten.__rshift__): operator.rshift,
        aten.gcd: jnp.gcd,
        aten.lcm: lambda a, b: jnp.abs(jnp.lcm(a, b)),
    },
    promote=Promotion.COMMON,
    check=_check_integer,
)
