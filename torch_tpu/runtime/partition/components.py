"""Finds pieces of a graph that do not depend on each other, such as an optimizer's update of each parameter.

A `_foreach` op interleaves those pieces, so they are not runs of nodes.
"""

import collections
import itertools
from collections.abc import Sequence

from torch_tpu.lowering.ir import Graph
from torch_tpu.runtime.partition.loops import MANY_TURNS


def sections(graph: Graph, nodes: Sequence[int]) -> list[Sequence[int]]:
    """Cuts before a node that gathers many values and after one that many nodes read, as gradient clipping has.

    Either would join all the pieces into one.
    """
    producer = {result: at for at, i in enumerate(nodes) for result in graph.nodes[i].results}
    readers: collections.Counter[int] = collections.Counter()
    edges = {0, len(nodes)}
    for at, i in enumerate(nodes):
        sources = {producer[reference] for reference in graph.nodes[i].operands if reference in producer}
        readers.update(sources)
        if len(sources) >= MANY_TURNS:
            edges.add(at)
    edges.update(at + 1 for at, count in readers.items() if count >= MANY_TURNS)
    return [nodes[start:stop] for start, stop in itertools.pairwise(sorted(edges))]


def components(graph: Graph, nodes: Sequence[int]) -> list[list[int]]:
    """The connected components, by union-find. Each keeps its nodes' order, and they may run in any order."""
    parent = {i: i for i in nodes}

    def root(i: int) -> int:
        while parent[i] != i:
            parent[i] = i = parent[parent[i]]
        return i

    producer = {result: i for i in nodes for result in graph.nodes[i].results}
    for i in nodes:
        for reference in graph.nodes[i].operands:
            if reference in producer:
                parent[root(i)] = root(producer[reference])
    found = collections.defaultdict(list)
    for i in nodes:
        found[root(i)].append(i)
    return list(found.values())
