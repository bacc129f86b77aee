"""Compiles one of Dynamo's graphs."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx, nn
from torch._C import _has_storage
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._guards import TracingContext
from torch._ops import OpOverload

from torch_tpu import _C
from torch_tpu.compile._graph_call import GraphCall
from torch_tpu.compile._rewrite import mark_recomputation, own_copy, return_views_of_inputs
from torch_tpu.lowering.registry import RULES
from torch_tpu.runtime.op_plans import call_with


def meta_result(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    """What the op's rule says that it returns."""
    _C.start()
    meta, rest = RULES[op].meta, op._schema.arguments[len(args) :]
    assert meta is not None
    return call_with(meta, op, [*args, *(kwargs.get(each.name, each.default_value) for each in rest)])


def _share_storage(inputs: Sequence[Any]) -> bool:
    storages = [x.untyped_storage()._cdata for x in inputs if type(x) in (Tensor, nn.Parameter) and _has_storage(x)]
    return len(set(storages)) < len(storages)


def compile_graph(module: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    """PyTorch's decompositions are left to the lowering, so compiled and eager code use the same rules."""
    for name, value in options.items():
        if not name.startswith("xla_") or not isinstance(value, bool | int | float | str):
            raise ValueError(
                f"torch.compile on tpu takes XLA's options, such as {{'xla_tpu_scoped_vmem_limit_kib': 65536}}, "
                f"but got {{{name!r}: {value!r}}}."
            )
    _C.start()

    def forward(graph: fx.GraphModule, is_training: bool) -> GraphCall:
        graph, metadata = own_copy(graph), TracingContext.get().fw_metadata
        assert metadata is not None
        return_views_of_inputs(graph.graph, metadata)
        return GraphCall(graph, options, is_training_forward=is_training)

    def backward(graph: fx.GraphModule, _: Any) -> GraphCall:
        graph = own_copy(graph)
        mark_recomputation(graph.graph)
        return GraphCall(graph, options)

    compile_all = aot_autograd(
        fw_compiler=lambda graph, _: forward(graph, is_training=True),
        bw_compiler=backward,
        inference_compiler=lambda graph, _: forward(graph, is_training=False),
    )
    # AOTAutograd merges overlapping inputs into one, and would then replay the steps that made a view of either on all
    # of the merged one. Without replay it takes the view's geometry from our output.
    with config.patch(view_replay_for_aliased_outputs=False) if _share_storage(inputs) else contextlib.nullcontext():
        return compile_all(module, inputs)
