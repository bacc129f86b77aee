"""The three ways to give an op to the device: a rule, a decomposition and a kernel. See docs/adding-an-op.md."""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import torch

from torch_tpu._compat import OpOverload, OpOverloadPacket, dispatch_has_kernel, op_schema

aten: Any = torch.ops.aten
Op = OpOverload | OpOverloadPacket
Function = TypeVar("Function", bound=Callable[..., Any])

# A rule's annotations say how each argument arrives. Under `int`, `float` or `Number`, a number is a constant.
Number = bool | int | float | complex
# A run-time number: a 0-d int64, float32 or float64 array. Only bools and complex numbers stay Python's.
Scalar = jax.Array | Number
# A tensor whose contents are not read.
Template = jax.ShapeDtypeStruct


class Promotion(enum.Enum):
    """The dtype to which a pointwise rule's tensors and numbers are converted before it sees them."""

    COMMON = enum.auto()  # That of PyTorch's type promotion.
    OPMATH = enum.auto()  # The same, but float32 in place of a narrower float.


@dataclasses.dataclass(frozen=True)
class Rule:
    """`function` gets the op's arguments, with arrays for tensors. Its results are converted and broadcast to fit.

    It may also take `out` (the outputs' templates), `rng` (a JAX random key) and `precision`, as keywords.
    The other callables get the op's arguments as PyTorch has them, and must not read their data.
    """

    function: Callable[..., Any]
    promote: Promotion | None = None
    check: Callable[..., None] | None = None  # Raises what the CPU would and the meta kernel does not.
    meta: Callable[..., Any] | None = None  # Gives the outputs, as meta tensors, in place of the meta kernel.
    when: Callable[..., bool] | None = None  # Where this is false, the op's kernel or decomposition serves.
    random_when: Callable[..., bool] | None = None  # Where this is false, nothing is drawn and `rng` is None.
    mutates: Sequence[str] = ()  # Arguments whose new values it returns after the outputs.
    mutates_when: Callable[..., bool] | None = (
        None  # Where this is false, they are left alone: it returns None for them.
    )
    specialize: Sequence[float] = ()  # Numbers that it gets as constants, even for a Scalar.
    has_effect: bool = False  # It must run even if it has no elements to compute.
    fingerprint: str = ""  # For the disk cache: what a rule that is defined outside this package does.

    @functools.cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def takes(self, keyword: str) -> bool:
        """Whether the function requires this keyword."""
        found = self.parameters.get(keyword)
        return found is not None and found.kind is found.KEYWORD_ONLY and found.default is found.empty


RULES: dict[OpOverload, Rule] = {}
DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {}
KERNELS: dict[OpOverload, Callable[..., Any]] = {}
WAITING: set[OpOverload] = set()

_library = torch.library.Library("torch_tpu", "FRAGMENT")


def define(schema: str) -> OpOverload:
    """Declares an op of our own, for a kernel or decomposition to call where ATen has none that fits."""
    return getattr(torch.ops.torch_tpu, _library.define(schema)).default


def _overloads(ops: Sequence[Op]) -> Iterator[OpOverload]:
    """A packet stands for those of its overloads that reach a backend and have no out= argument."""
    for op in ops:
        if isinstance(op, OpOverload):
            yield op
            continue
        for overload in (getattr(op, name) for name in op.overloads()):
            if (
                dispatch_has_kernel(overload.name())
                and not overload.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
                and not any(argument.is_out for argument in op_schema(overload).arguments)
            ):
                yield overload


def _adder(
    table: dict[OpOverload, Any], ops: Sequence[Op], entry: Callable[[Any], Any]
) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        for op in _overloads(ops):
            if op in table:
                raise ValueError(f"{op} is defined twice.")
            table[op] = entry(function)
        return function

    return add


def rule(*ops: Op, **options: Any) -> Callable[[Function], Function]:
    """Lowers the ops with a function of JAX arrays. The options are the fields of `Rule`."""
    return _adder(RULES, ops, lambda function: Rule(function, **options))


def rules(table: Mapping[Any, Callable[..., Any]], **options: Any) -> None:
    """A rule for each op, or tuple of ops, in the table."""
    for ops, function in table.items():
        rule(*(ops if isinstance(ops, tuple) else (ops,)), **options)(function)


def decomposition(*ops: Op) -> Callable[[Function], Function]:
    """Defines the ops by other PyTorch ops. It is recorded once a signature, with its numbers as constants."""
    return _adder(DECOMPOSITIONS, ops, lambda function: function)


def kernel(*ops: Op, waits: bool = False) -> Callable[[Function], Function]:
    """The same, but run at every call: it may read a size back, or pass its numbers on to rules.

    If it `waits`, its failed checks are raised at the call. In a recorded body they spoil all the outputs instead.
    """
    WAITING.update(_overloads(ops) if waits else ())
    return _adder(KERNELS, ops, lambda function: function)
