"""Prepares one of AOTAutograd's graphs to be run on placeholders."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import must_recompute
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims import rng_prims
from torch._prims_common import (
    compute_elementwise_output_logical_to_physical_perm,
    is_non_overlapping_and_dense_or_false,
)
from torch.utils import _pytree as pytree

from torch_tpu import _C
from torch_tpu.compile import _higher_order
from torch_tpu.lowering.registry import RULES, aten
from torch_tpu.runtime.op_plans import PLANNERS

_PURE_NAMESPACES = {"aten", "prims", "torch_tpu", "_c10d_functional", "_dtensor"}
_STORAGE_OPS = {aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default}
_OURS = {"cond", "while_loop", "run_and_save_rng_state", "run_with_rng_state"}


def _all_nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            yield from part.graph.nodes


def _device_of(node: fx.Node) -> torch.device | None:
    """The tpu device that the node's value is on, if any."""
    values = pytree.tree_leaves(node.meta.get("val"))
    return next((x.device for x in values if isinstance(x, torch.Tensor) and x.device.type == "tpu"), None)


def must_run_in_python(module: fx.GraphModule) -> bool:
    """Whether the graph does something on the host that one recording would freeze: a custom op, or a CPU draw."""
    for node in _all_nodes(module):
        op = node.target
        if isinstance(op, HigherOrderOperator) and (op.name() not in _OURS or "rng" in op.name() and _on_cpu(node)):
            return True
        if isinstance(op, OpOverload) and op not in RULES and op not in PLANNERS:
            draws_on_cpu = torch.Tag.nondeterministic_seeded in op.tags and _device_of(node) is None
            if draws_on_cpu or op.namespace not in _PURE_NAMESPACES:
                return True
    return False


def _random_device(node: fx.Node) -> torch.device | None:
    """The partitioner gives its random nodes no value of their own."""
    named = node.kwargs.get("device")
    if isinstance(named, torch.device):
        return named if named.type == "tpu" else None
    return next(filter(None, map(_device_of, node.all_input_nodes)), None)


def _on_cpu(node: fx.Node) -> bool:
    return _random_device(node) is None


def addresses_storage(module: fx.GraphModule) -> bool:
    return any(node.target in _STORAGE_OPS for node in _all_nodes(module))


def _in_order(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    if x.permute(order).is_contiguous():
        return x
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def _forget_strides(graph: fx.Graph) -> None:
    """The graph was traced with the strides of fake tensors, which ours need not equal."""
    for node in list(graph.nodes):
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        elif node.target in _STORAGE_OPS and is_non_overlapping_and_dense_or_false(fake := node.args[0].meta["val"]):
            order, _ = compute_elementwise_output_logical_to_physical_perm(fake)
            with graph.inserting_before(node):
                node.update_arg(0, graph.call_function(_in_order, (node.args[0], order)))


def _replace_higher_order_ops(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        target: Any = None
        if node.target is torch.ops.higher_order.cond:
            target = _higher_order.Cond()
        elif node.target is torch.ops.higher_order.while_loop:
            target = _higher_order.WhileLoop()
        elif node.target is rng_prims.run_with_rng_state and _random_device(node):
            target = _higher_order.RunWithRandomState()
        elif node.target is rng_prims.run_and_save_rng_state and (device := _random_device(node)):
            target = _higher_order.RunAndSaveRandomState(device)
        if target is not None:
            node.target = target


def mark_recomputation(graph: fx.Graph) -> None:
    """Brackets the parts of a backward graph that activation checkpointing repeats from the forward one."""
    inside = False
    for node in list(graph.nodes):
        if node.op == "call_function" and node.target is not operator.getitem:
            recomputed = must_recompute(node) or node.target is rng_prims.run_with_rng_state
            if recomputed != inside:
                with graph.inserting_before(node):
                    graph.call_function(_C.set_recomputing, (inside := recomputed,))


def _lift_constants(module: fx.GraphModule) -> list[torch.Tensor]:
    """Makes the graph's tensors on the device into its last inputs, as tensor data is never compiled in."""
    graph = module.graph
    constants: list[torch.Tensor] = []
    for node in graph.find_nodes(op="get_attr"):
        value = operator.attrgetter(node.target)(module)
        if isinstance(value, torch.Tensor) and value.device.type == "tpu":
            with graph.inserting_before(next(other for other in graph.nodes if other.op != "placeholder")):
                node.replace_all_uses_with(graph.placeholder(f"constant_{len(constants)}"))
            graph.erase_node(node)
            constants.append(value)
    return constants


def rewrite(module: fx.GraphModule) -> tuple[fx.GraphModule, list[torch.Tensor]]:
    """The module, changed in place, and the tensors to pass after its own arguments."""
    constants = _lift_constants(module)
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            _forget_strides(part.graph)
            _replace_higher_order_ops(part.graph)
            part.recompile()
    return module, constants
