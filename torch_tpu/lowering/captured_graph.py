"""A recorded graph as the computation of a single node: a decomposition, or a graph from torch.compile."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from torch_tpu.lowering.evaluate import Evaluation
from torch_tpu.lowering.ir import Graph, Inputs, Node, View, digest_of
from torch_tpu.lowering.storage import Storage


class Output(NamedTuple):
    view: View
    offset: int
    reference: int | None


@dataclasses.dataclass(frozen=True, eq=False)
class CapturedGraph:
    graph: Graph
    placeholders: Sequence[View]
    origins: Sequence[int | bytes]  # Of each of the graph's inputs: a placeholder's index, or a constant.
    outputs: Sequence[Output]
    draws: int

    @functools.cached_property
    def digest(self) -> bytes:
        nodes = [(node.signature.digest, node.operands, node.recomputed) for node in self.graph.nodes]
        numbers = self.graph.ints.tobytes(), self.graph.floats.tobytes()
        return digest_of(nodes, numbers, self.origins, self.placeholders, self.outputs)

    @property
    def has_effect(self) -> bool:
        return any(node.signature.has_effect for node in self.graph.nodes)

    def __call__(self, inputs: Inputs) -> list[Array]:
        graph = self.graph
        views = {output.reference: output.view for output in self.outputs}
        views.update((~i, view) for i, view in enumerate(graph.inputs))

        def storage_of(index: int, origin: int | bytes) -> Storage:
            if isinstance(origin, int):
                operand = inputs.operands[origin]
                assert operand is not None
                return Storage.of_tensor(self.placeholders[origin], operand)
            template = views[~index].storage_template
            return Storage(template, jnp.asarray(np.frombuffer(origin, template.dtype)))

        def random_of(node: Node) -> tuple[Any, Any]:
            assert inputs.random is not None
            seed, offset = inputs.random
            return seed, offset + graph.ints[node.random[1]]

        evaluation = Evaluation(
            graph,
            [storage_of(*item) for item in enumerate(self.origins)],
            int_at=lambda i: int(graph.ints[i]),
            floats_of=lambda node: graph.floats[node.floats].astype(node.signature.float_dtype),
            random_of=random_of,
        )
        evaluation.run()
        return [evaluation.storage(reference, view).read(view, offset) for view, offset, reference in self.outputs]
