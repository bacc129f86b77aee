"""The two nodes that undo an optimizer step whose gradients come from a failed check: see csrc/aten/step_guard.h."""

from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import torch
from jax import Array

from torch_tpu.lowering.dtypes import reinterpret
from torch_tpu.lowering.ir import Graph, Inputs, Shape, Signature, View


def any_failed(inputs: Inputs) -> list[Array]:
    """Whether a check that the operands depend on has failed. Only the whole module knows, so `lower` computes it."""
    raise AssertionError("This node is not traced by itself.")


def keep_if(inputs: Inputs) -> list[Array]:
    flag, old, new = map(jnp.asarray, inputs.operands)
    return [jnp.where(flag, reinterpret(old, new.dtype).reshape(new.shape), new)]


def describe(chooses: bool, types: Sequence[tuple[torch.dtype, Shape]]) -> Signature:
    views = tuple(View.whole(*storage) for storage in types)
    if chooses:
        return Signature("torch_tpu::keep_if", views, views[-1:], keep_if)
    return Signature("torch_tpu::any_failed", views, (View.whole(torch.bool, ()),), any_failed)


def upstream(graph: Graph, references: Iterable[int | None]) -> tuple[set[int], list[int]]:
    """The nodes and the inputs from which a fault would spread to these values. A guard stops that of its new value."""
    reached, nodes = set(references), set()
    for index in reversed(range(len(graph.nodes))):
        node = graph.nodes[index]
        if not reached.isdisjoint(node.results):
            nodes.add(index)
            reached.update(node.operands[1:2] if node.signature.compute is keep_if else node.operands)
    return nodes, [~reference for reference in reached if reference is not None and reference < 0]
