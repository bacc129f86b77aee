"""TORCH_TPU_DEBUG_NANS: looks at what each program returns, and replays one that returns a NaN to find its source."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch

from torch_tpu import _C
from torch_tpu._lru import Lru
from torch_tpu.lowering.ir import Graph, Node, Signature, View, digest_of
from torch_tpu.lowering.module import Variant
from torch_tpu.runtime import events, pjrt
from torch_tpu.runtime.capture import read_graph
from torch_tpu.runtime.compiler import Compiler
from torch_tpu.runtime.faults import Fault
from torch_tpu.runtime.launcher import Launcher
from torch_tpu.runtime.peers import order
from torch_tpu.runtime.program import Program

_REMEMBERED = 1 << 18


def _can_be_nan(view: View) -> bool:
    return view.storage_nbytes > 0 and (view.storage_dtype.is_floating_point or view.storage_dtype.is_complex)


def _with_probes(graph: Graph, references: Sequence[int]) -> Graph:
    """The graph and one more node, whose result has a flag for each of the storages: whether it holds a NaN."""
    views = [graph.inputs[~i] if i < 0 else graph.results[i] for i in references]
    strides = ([int(np.prod(view.storage_shape[d + 1 :])) for d in range(len(view.storage_shape))] for view in views)
    whole = tuple(
        View.dense(view.storage_dtype, view.storage_shape, step) for view, step in zip(views, strides, strict=True)
    )
    flags = View.dense(torch.bool, (len(whole),), (1,))
    signature = Signature(
        "has_nan",
        whole,
        (flags,),
        lambda inputs: [jnp.stack([jnp.isnan(x).any() for x in inputs.operands if x is not None])],
    )
    ints, none = len(graph.ints), range(0)
    results, offsets = range(len(graph.results), len(graph.results) + 1), range(ints, ints + len(whole))
    node = Node(signature, references, results, offsets, none, none, none, False)
    padded = np.concatenate([graph.ints, np.zeros(len(whole), np.int64)])
    return Graph([*graph.nodes, node], graph.inputs, [*graph.results, flags], padded, graph.floats)


def _source(graph: Graph, spoilt: set[int], outputs: Sequence[int]) -> tuple[Node, bool] | None:
    """The first node from which a NaN reaches the outputs, and whether it made one from none. Others do no harm."""
    reached, nodes = spoilt.intersection(outputs), []
    for node in reversed(graph.nodes):
        if reached.intersection(node.results):
            read = spoilt.intersection(node.operands)
            reached |= read
            nodes.append((node, not read))
    return next((found for found in reversed(nodes) if found[1]), nodes[-1] if nodes else None)


class NanLauncher(Launcher):
    """It waits for each program. None may donate, as a replay needs the inputs."""

    def __init__(self, client: pjrt.Client, compiler: Compiler) -> None:
        super().__init__(client)
        self._compiler = compiler
        self._probes: Lru[tuple[bytes, Variant, int], Program] = Lru(1024)
        self._origins: Lru[int, str] = Lru(_REMEMBERED)  # By the id of an op's first result.
        self._forward_sites: Lru[int, events.Site] = Lru(_REMEMBERED)  # By the number of an autograd node.

    def note_op(self, result: int) -> None:
        site, node = events.current_site(), torch._C._current_autograd_node()
        origin = f"at {site}"
        if node is None:
            # Autograd makes an op's node just before the op runs. Ops that have none come later, and leave it alone.
            self._forward_sites.get_or_make(torch.autograd._get_sequence_nr() - 1, lambda: site)
        elif forward := self._forward_sites.get(node._sequence_nr()):
            origin = f"in {node.name()}, the backward pass of the op at {forward}"
        else:
            origin = f"in {node.name()}, during the backward pass at {site}"
        self._origins.put(result, origin)

    def launch(self, graph: _C.Graph, program: Program) -> None:
        super().launch(graph, program)
        views = [view for signature in graph.signatures() for view in signature.results]
        buffers = graph.result_buffers()
        outputs = [i for i in itertools.compress(range(len(views)), graph.live) if _can_be_nan(views[i])]
        if not outputs or any(isinstance(buffers[i], Fault) for i in outputs):
            return
        returned = Graph([], [views[i] for i in outputs], [], np.zeros(0, np.int64), np.zeros(0))
        # A program that failed as it ran fails its probe too, and is reported when it retires.
        with contextlib.suppress(RuntimeError):
            buffers = [buffers[i] for i in outputs]
            self.watchdog.wait(buffers[0], order.timeout if program.interface.ranks else None)
            if self._probe(graph, returned, [~i for i in range(len(outputs))], buffers, b"", ()):
                self.note(Fault(FloatingPointError, self._explain(graph, program, outputs)))

    def _probe(
        self, cut: _C.Graph, graph: Graph, references: list[int], inputs: list[Any], key: bytes, ints: tuple[int, ...]
    ) -> set[int]:
        """Runs `graph`, whose numbers are those of `cut`. Returns the storages, of those named, that hold a NaN."""
        probed = _with_probes(graph, references)
        shapes = digest_of(key, probed.nodes[-1].signature.digest, np.delete(probed.ints, ints).tobytes())
        variant = Variant(ints, (len(graph.results),), ())
        program = self._probes.get_or_make(
            (shapes, variant, cut.device), lambda: self._compiler.program(probed, shapes, variant, cut.device)[0]
        )
        results = self._client.runner(program.executable, ())([*inputs, *self._scalars.of(cut, program)])
        flags = results.disassemble_into_single_device_arrays()[0][0]
        return set(itertools.compress(references, self._client.download(flags).reshape(-1)))

    def _explain(self, cut: _C.Graph, program: Program, outputs: Sequence[int]) -> str:
        graph, ids = read_graph(cut), cut.result_ids()
        unknown = f"A program of {len(graph.nodes)} ops, launched at {events.current_site()}, returned a NaN"
        if program.interface.ranks:
            return f"{unknown}. It has collectives, so one rank cannot replay it."
        references = [~i for i, view in enumerate(graph.inputs) if _can_be_nan(view)]
        references += [i for i, view in enumerate(graph.results) if _can_be_nan(view)]
        try:
            spoilt = self._probe(cut, graph, references, cut.input_buffers(), cut.shapes, program.variant.runtime_ints)
        except RuntimeError as error:
            return f"{unknown}, and its replay failed: {error}"
        if (found := _source(graph, spoilt, outputs)) is None:
            return f"{unknown}, which its replay did not. Run it in EagerMode.DEFER_NEVER."
        node, made = found
        # A write through a view is not an op of the user's, and its result's id may be one that an op had before.
        origin = node.signature.compute and self._origins.get(ids[node.results[0]]) or f"before {events.current_site()}"
        if node.signature.name == "torch.compile" and made:
            return f'A compiled graph made a NaN, {origin}. torch.compiler.set_stance("force_eager") shows which op.'
        if made:
            return f"{node.signature} made a NaN, {origin}."
        return f"{node.signature} read a NaN from the host or from an earlier program, {origin}."
