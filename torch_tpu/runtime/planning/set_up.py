"""Tells a model's initialisation from its steps."""

import re

from torch_tpu.lowering.ir import Graph, Signature

_PRODUCT = re.compile(r"mm$|convolution|attention|torch\.compile")
_MANY_DRAWS = 16


def is_product(signature: Signature) -> bool:
    return _PRODUCT.search(signature.name) is not None


def set_up_cuts(graph: Graph, live: bytes) -> list[int]:
    """Where to split a graph that no matrix product came before.

    Without gradients nothing cuts initialisation from the first call, whose time would include it. And the compiler
    spends seconds on each random draw, but with a program for each, all the weights of one shape share theirs.
    """
    last_use = {reference: i for i, node in enumerate(graph.nodes) for reference in node.operands}
    after_draws, end, needed_until, has_drawn = [], 0, 0, False
    for i, node in enumerate(graph.nodes):
        if is_product(node.signature):
            break
        has_drawn = has_drawn or node.signature.draws > 0
        needed_until = max(
            needed_until, *(0 if live[result] else last_use.get(result, 0) for result in node.results), 0
        )
        if any(live[result] for result in node.results):
            end = i + 1
            if has_drawn and needed_until <= i:  # A cut must not make an intermediate result into an output.
                after_draws.append(end)
                has_drawn = False
    else:
        end = 0
    return sorted({end, *(after_draws if len(after_draws) >= _MANY_DRAWS else ())} - {0, len(graph.nodes)})
