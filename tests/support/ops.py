"""Ops that exist only for a test."""

import torch

import torch_tpu  # noqa: F401


def define_unary(name, function):
    """An op that keeps its operand's shape, and whose rule is `function`."""
    from torch_tpu.lowering import registry
    from torch_tpu.runtime import frontend

    torch.tpu.init()
    op = registry.define(f"{name}(Tensor x) -> Tensor")
    registry.rule(op, meta=lambda x: torch.empty_like(x, device="meta"))(function)
    frontend.register_ops()
    return op
