"""Compiles one of Dynamo's graphs."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._ops import OpOverload

from torch_tpu import _C
from torch_tpu.compile._graph_call import GraphCall
from torch_tpu.compile._rewrite import mark_recomputation
from torch_tpu.lowering.registry import RULES
from torch_tpu.runtime.op_plans import call_with


def _own_copy(module: fx.GraphModule) -> fx.GraphModule:
    """AOTAutograd keeps the module, and may hand it over again."""
    return fx.GraphModule(module, copy.deepcopy(module.graph))


def meta_result(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    """What the op's rule says that it returns."""
    _C.start()
    meta, rest = RULES[op].meta, op._schema.arguments[len(args) :]
    assert meta is not None
    return call_with(meta, op, [*args, *(kwargs.get(each.name, each.default_value) for each in rest)])


def compile_graph(module: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    """PyTorch's decompositions are left to the lowering, so compiled and eager code use the same rules."""
    for name, value in options.items():
        if not name.startswith("xla_") or not isinstance(value, bool | int | float | str):
            raise ValueError(
                f"torch.compile on tpu takes XLA's options, such as {{'xla_tpu_scoped_vmem_limit_kib': 65536}}, "
                f"but got {{{name!r}: {value!r}}}."
            )
    _C.start()

    def backward(graph: fx.GraphModule, _: Any) -> GraphCall:
        graph = _own_copy(graph)
        mark_recomputation(graph.graph)
        return GraphCall(graph, options)

    return aot_autograd(
        fw_compiler=lambda graph, _: GraphCall(_own_copy(graph), options, is_training_forward=True),
        bw_compiler=backward,
        inference_compiler=lambda graph, _: GraphCall(_own_copy(graph), options),
    )(module, inputs)
