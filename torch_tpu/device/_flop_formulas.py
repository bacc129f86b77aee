"""Tells FlopCounterMode the cost of the fused attention that the device uses, for which PyTorch has no formula."""

import torch

from torch_tpu._import_hook import after_import


def _add_formulas() -> None:
    from torch.utils import flop_counter

    aten, formulas = torch.ops.aten, flop_counter.flop_registry
    formulas.setdefault(aten._scaled_dot_product_fused_attention_overrideable, flop_counter.sdpa_flop)
    formulas.setdefault(aten._scaled_dot_product_fused_attention_overrideable_backward, flop_counter.sdpa_backward_flop)


def register() -> None:
    """A counter copies the formulas when it is made, which may be before the device's first use."""
    after_import("torch.utils.flop_counter", _add_formulas)
