"""Tells a model's initialisation from its steps, and keeps it quick to plan."""

import dataclasses
import re
from collections.abc import Sequence

from jax import Array

from torch_tpu.lowering.ir import Graph, Inputs, Signature

_PRODUCT = re.compile(r"mm$|convolution|attention|torch\.compile")
_MANY_FILLS = 16


def is_product(signature: Signature) -> bool:
    return _PRODUCT.search(signature.name) is not None


def end_of_set_up(signatures: Sequence[Signature], live: bytes) -> int | None:
    """One past the last op that makes a lasting tensor before the first matrix product, if there is a product."""
    end = results = 0
    for i, signature in enumerate(signatures):
        if is_product(signature):
            return end
        if any(live[results : (results := results + len(signature.results))]):
            end = i + 1
    return None


def _is_random_fill(signature: Signature) -> bool:
    return signature.draws > 0 and len(signature.unread) == len(signature.operands) and len(signature.results) == 1


def _plain_fill(inputs: Inputs) -> list[Array]:
    """The offset differs from draw to draw, and XLA does not know it, so it can neither merge nor fold these."""
    assert inputs.random is not None
    return [inputs.random[1].astype("int32")]


def with_plain_fills(graph: Graph) -> Graph:
    """The compiler spends seconds on each random fill, and a model has hundreds. One of each kind is enough to try."""
    signatures = [node.signature for node in graph.nodes]
    if sum(map(_is_random_fill, signatures)) < _MANY_FILLS or any(map(is_product, signatures)):
        return graph
    nodes, kinds = [], set()
    for node, signature in zip(graph.nodes, signatures, strict=True):
        if _is_random_fill(signature):
            if (kind := (signature.name, signature.results[0].dtype)) in kinds:
                node = node._replace(signature=dataclasses.replace(signature, compute=_plain_fill, static="plain"))
            kinds.add(kind)
        nodes.append(node)
    return dataclasses.replace(graph, nodes=nodes)
