"""Decides how the recording kernel serves each op: csrc/aten/frontend.h describes the answer."""

import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

from torch_tpu import _C
from torch_tpu._C import ArgumentUse, OpKind, OpRoute
from torch_tpu._compat import OpOverload, decomposition_table, op_name, op_schema
from torch_tpu.lowering.registry import DECOMPOSITIONS, KERNELS, RULES, WAITING, Rule, Template
from torch_tpu.lowering.rule_call import mentions_type

# Ops that make their own signatures, each by a function from a call_specs.Call to its spec.
SPECIFIERS: dict[OpOverload, Callable[[Any], Any]] = {}

# What ATen's schemas do not say of in-place and out= variants.
_COMPUTE_IN_OUT_DTYPE = {"sum", "nansum", "prod", "mean", "cumsum", "cumprod"}
_CAST_TO_OUT_DTYPE = {"cat", "_cat", "stack", "bernoulli", "normal", "all", "any", "searchsorted", "bucketize"}
_NO_ALIASING = {
    "cat",
    "gather",
    "index",
    "index_select",
    "masked_select",
    "nonzero",
    "take",
    "linalg_cross",
    "kthvalue",
}
_NO_ALIASING_IN_PLACE = {"index_add", "index_copy", "index_put", "_index_put_impl", "index_reduce", "put", "scatter"}
_NO_ALIASING_IN_PLACE |= {"scatter_add", "scatter_reduce"}
_MAY_SELF_OVERLAP = {"fill", "zero"}


def find_op(name: str, overload: str) -> OpOverload:
    namespace, _, base = name.partition("::")
    return getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")


def find_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    return DECOMPOSITIONS.get(op) or decomposition_table.get(op)


def call_with(function: Callable[..., Any], op: OpOverload, arguments: Sequence[Any]) -> Any:
    """Calls `function` with one value for each of the op's arguments, by position or keyword as its schema says."""
    schema = op_schema(op).arguments
    keywords = {a.name: value for a, value in zip(schema, arguments, strict=True) if a.kwarg_only}
    return function(*arguments[: len(schema) - len(keywords)], **keywords)


def as_kernel(function: Callable[..., Any], op: OpOverload) -> Callable[[list[Any]], Any]:
    return functools.partial(call_with, function, op)


def find_kernel(op: OpOverload) -> Callable[[list[Any]], Any]:
    kernel = as_kernel(KERNELS[op], op)

    def run_and_wait(arguments: list[Any]) -> Any:
        returned = kernel(arguments)
        if not _C.is_capturing():
            _C.synchronize(arguments[0].device.index)
        return returned

    return run_and_wait if op in WAITING else kernel


def _mentions(annotation: Any, wanted: type) -> bool:
    return annotation is wanted or any(_mentions(part, wanted) for part in typing.get_args(annotation))


def _use(argument: torch.Argument, parameter: inspect.Parameter | None) -> ArgumentUse:
    if parameter is None:
        return ArgumentUse.STATIC
    # A table's functions have no annotations, or JAX's own as text. They take their numbers at run time.
    if parameter.annotation is parameter.empty or isinstance(parameter.annotation, str):
        return ArgumentUse.STATIC if mentions_type(argument.type, torch.IntType) else ArgumentUse.RUNTIME
    if _mentions(parameter.annotation, jax.Array):
        return ArgumentUse.RUNTIME
    return ArgumentUse.LAYOUT if _mentions(parameter.annotation, Template) else ArgumentUse.STATIC


def argument_uses(op: OpOverload, rule: Rule) -> list[ArgumentUse]:
    """What the rule's annotations ask for. Its last positional parameter also stands for any arguments after it."""
    positional = [p for p in rule.parameters.values() if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    return [
        _use(each, rule.parameters.get(each.name) if each.kwarg_only else positional[min(i, len(positional) - 1)])
        for i, each in enumerate(op_schema(op).arguments)
    ]


def _sources(inputs: Sequence[torch.Argument], functional: OpOverload) -> list[int] | None:
    """Where each of the functional op's arguments is among a variant's inputs, or None if they do not match."""
    keywords = {argument.name: i for i, argument in enumerate(inputs) if argument.kwarg_only}
    sources = []
    for i, argument in enumerate(op_schema(functional).arguments):
        source = keywords.get(argument.name) if argument.kwarg_only else i
        if source is None and argument.has_default_value():
            sources.append(OpRoute.OUT_DEVICE if argument.name == "device" else OpRoute.DEFAULT)
        elif source is not None and source < len(inputs) and inputs[source].type == argument.type:
            sources.append(source)
        else:
            return None
    return sources if {source for source in sources if source >= 0} == set(range(len(inputs))) else None


def _is_served(op: OpOverload) -> bool:
    return op in RULES or op in KERNELS or find_decomposition(op) is not None


def _route_variant(op: OpOverload) -> OpRoute | None:
    """Derives an in-place or out= op from the functional op with the same inputs."""
    arguments, name = op_schema(op).arguments, op_name(op)
    inputs = [argument for argument in arguments if not argument.is_out]
    in_place = len(inputs) == len(arguments)
    if in_place:
        if not op_schema(op).is_mutable or not name.endswith("_") or len(op_schema(op).returns) != 1:
            return None
        name = f"__{name[3:]}" if name.startswith("__i") else name[:-1]
    namespace = getattr(torch.ops, op.namespace)
    packets = [getattr(namespace, base) for base in (name, f"{name}_functional") if hasattr(namespace, base)]
    for functional in (getattr(packet, overload) for packet in packets for overload in packet.overloads()):
        returns = [value.type for value in op_schema(functional).returns]
        sources = _sources(inputs, functional)
        if (
            sources is None
            or returns != [torch.TensorType.get()] * len(op_schema(op).returns)
            or not _is_served(functional)
        ):
            continue
        route = OpRoute(OpKind.IN_PLACE if in_place else OpKind.OUT)
        route.set_functional(op_schema(functional).name, op_schema(functional).overload_name)
        route.sources = sources
        names = [argument.name for argument in op_schema(functional).arguments]
        if "dtype" in names and (name in _COMPUTE_IN_OUT_DTYPE or sources[names.index("dtype")] == OpRoute.DEFAULT):
            route.dtype_argument = names.index("dtype")
        casts = torch.Tag.pointwise in functional.tags or name in _CAST_TO_OUT_DTYPE or name.startswith("linalg_")
        route.exact_dtype = not (in_place or casts)
        route.no_aliasing = name in _NO_ALIASING or (in_place and name in _NO_ALIASING_IN_PLACE)
        route.may_self_overlap = name in _MAY_SELF_OVERLAP
        return route
    return None


def route_op(name: str, overload: str) -> OpRoute:
    op = find_op(name, overload)
    recorded = OpRoute(OpKind.RECORD)
    if rule := RULES.get(op):
        recorded.uses, recorded.specialized = argument_uses(op, rule), rule.specialize
        recorded.reads_precision = rule.takes("precision")
        return recorded
    recorded.uses, recorded.reads_precision = [ArgumentUse.STATIC] * len(op_schema(op).arguments), True
    if op in SPECIFIERS:
        return recorded
    if op in KERNELS:
        return OpRoute(OpKind.KERNEL, kernel=find_kernel(op))
    if op not in DECOMPOSITIONS and (variant := _route_variant(op)):
        return variant
    if find_decomposition(op) and not any(argument.is_out for argument in op_schema(op).arguments):
        return recorded
    return OpRoute(OpKind.FALLBACK)
