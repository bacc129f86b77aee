"""Makes XLA round the result of each float op of a StableHLO module, as the module is written.

XLA's algebraic simplifier treats floats as real numbers: `a / b / c` becomes `a / (b * c)`, `log(exp(a))` becomes `a`,
and `(a + 1e7) - 1e7` becomes `a`. LLVM fuses a product with the sum that uses it. No option turns either off.

Each such rewrite matches an op together with what made its operand. So this pass works out what XLA could take each
value for, and where that would allow a rewrite, multiplies the operand by a 1 that is behind an optimization barrier.
The value is the same and the ops still fuse into one loop. Before a sum it is free: `fma(a * b, 1, c)` is `a * b + c`.
"""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

# What a value may turn out to be, once XLA has inlined calls and simplified the ops that only move data. Bit flags.
Origins = int
PRODUCT, QUOTIENT, FUNCTION, SCATTER, CONSTANT, BROADCAST, ONE = (1 << bit for bit in range(7))
_ANY = PRODUCT | QUOTIENT | FUNCTION | SCATTER | CONSTANT | BROADCAST  # ONE is left out: it alone is a certainty.

# For each op: the origins that each of its operands must hide, and the origin of its result.
_ADDEND = PRODUCT | FUNCTION | SCATTER | CONSTANT  # The code of a function may end in a product.
_ARGUMENT = PRODUCT | QUOTIENT | FUNCTION | CONSTANT
_FUNCTIONS = "atan2 cbrt cosine exponential exponential_minus_one log log_plus_one logistic power rsqrt sine tan tanh"
_ARITHMETIC: dict[str, tuple[tuple[Origins, Origins], Origins]] = {
    "add": ((_ADDEND, _ADDEND), 0),
    "subtract": ((_ADDEND, _ADDEND), 0),
    "multiply": ((CONSTANT, CONSTANT), PRODUCT),  # A product of two functions is in `_arithmetic`.
    "divide": ((QUOTIENT | CONSTANT | BROADCAST, QUOTIENT | FUNCTION | CONSTANT | BROADCAST), QUOTIENT),
    "remainder": ((CONSTANT, CONSTANT), 0),
} | dict.fromkeys(["sqrt", *_FUNCTIONS.split()], ((_ARGUMENT, _ARGUMENT), FUNCTION))
_CHLO = ((_ARGUMENT,) * 3, _ANY & ~(SCATTER | CONSTANT | BROADCAST))  # XLA expands these ops into arithmetic.
_BY_PARTS = ("stablehlo.add", "stablehlo.subtract", "stablehlo.multiply")
_CONTROL_FLOW = ("while", "case", "if")
# XLA:CPU gives a longer sum to a library, for which it would store a whole array of ones. Its order is open anyway.
_SHORT_SUM = 32
_FLOATS = (ir.F32Type, ir.BF16Type, ir.F16Type, ir.F64Type, ir.ComplexType)


def _union(origins: Iterable[Origins]) -> Origins:
    return functools.reduce(operator.or_, origins, 0) & _ANY


def _is_float(value: Any) -> bool:
    return isinstance(getattr(value.type, "element_type", None), _FLOATS)


def _is_complex(value: Any) -> bool:
    return isinstance(value.type.element_type, ir.ComplexType)


def _is_one(constant: Any) -> bool:
    kind = constant.result.type
    if kind.rank or not isinstance(kind.element_type, ir.IntegerType | ir.FloatType):
        return False
    number: Any = ir.DenseElementsAttr(constant.attributes["value"]).get_splat_value()
    return number.value == 1


def _sums_one_term(dot: Any) -> bool:
    """Whether XLA makes a plain product of this matrix product."""
    dims = stablehlo.DotDimensionNumbers(dot.attributes["dot_dimension_numbers"]).lhs_contracting_dimensions
    return all(dot.operands[0].type.shape[dim] == 1 for dim in dims)


class _Analysis:
    """Follows the origins of values through a module. A function is visited once for each list of its arguments'."""

    def __init__(self, module: ir.Module) -> None:
        self.hidden: dict[Any, list[Origins]] = {}  # The ops to rewrite, and what each of their operands must hide.
        self.reducers: set[str] = set()  # Functions that a reduction or a sort calls. XLA takes no barrier there.
        self._symbols = ir.SymbolTable(module.operation)
        self._results: dict[tuple[str, tuple[Origins, ...]], Sequence[Origins]] = {}

    def body(self, function: str) -> Any:
        return self._symbols[function].regions[0].blocks[0]

    def call(self, function: str, arguments: Sequence[Origins]) -> Sequence[Origins]:
        key = function, tuple(arguments)
        if key not in self._results:
            body = self.body(function)
            self._results[key] = self._block(body, dict(zip(body.arguments, arguments, strict=True)))
        return self._results[key]

    def _block(self, block: Any, known: dict[Any, Origins]) -> Sequence[Origins]:
        operands: list[Origins] = []
        for view in block.operations:
            op = view.operation
            operands = [known.get(value, _ANY) for value in op.operands]  # What a loop carries may be anything.
            dialect, _, name = op.name.partition(".")
            if name == "call":
                known.update(zip(op.results, self.call(op.attributes["callee"].value, operands), strict=True))
            elif name in _CONTROL_FLOW:
                for region in op.regions:
                    self._block(region.blocks[0], known)
            elif name != "return" and len(op.results):
                origins = self._chlo(op, name, operands) if dialect == "chlo" else self._stablehlo(op, name, operands)
                known.update(dict.fromkeys(op.results, origins))
        return operands  # The last op returns them.

    def _hide(self, op: Any, position: int, origins: Origins) -> None:
        if origins and _is_float(op.operands[position]):
            self.hidden.setdefault(op, [0] * len(op.operands))[position] |= origins

    def _chlo(self, op: Any, name: str, operands: Sequence[Origins]) -> Origins:
        if name in ("top_k", "next_after", "ragged_dot"):
            return _union(operands)
        return self._arithmetic(op, operands, *_CHLO)

    def _arithmetic(self, op: Any, operands: Sequence[Origins], unsafe: Sequence[Origins], result: Origins) -> Origins:
        if not _is_float(op.operands[0]):
            return CONSTANT | BROADCAST  # XLA folds integers in many ways, all of them exact.
        if result == PRODUCT:
            left, right = operands
            if (left | right) & ONE:  # Such as the `alpha` of most sums. XLA drops it.
                return right if left & ONE else left
            self._hide(op, 0, left & right & FUNCTION)
        if op.name in _BY_PARTS and _is_complex(op.result):
            self.hidden.setdefault(op, [0, 0])
        for position, origins in enumerate(operands):
            self._hide(op, position, origins & unsafe[position])
        return result | functools.reduce(operator.and_, operands, BROADCAST)

    def _stablehlo(self, op: Any, name: str, operands: Sequence[Origins]) -> Origins:
        if name in _ARITHMETIC:
            return self._arithmetic(op, operands, *_ARITHMETIC[name])
        match name:
            case "constant":
                return CONSTANT | (BROADCAST if op.result.type.rank else ONE * _is_one(op))
            case "reshape" | "transpose" | "slice" | "dynamic_slice":
                return operands[0]
            case "broadcast_in_dim":
                grows = math.prod(op.result.type.shape) > math.prod(op.operands[0].type.shape)
                return operands[0] | BROADCAST * grows
            case "compare":  # XLA takes `abs(a) >= 0` for true, even of a NaN.
                direction = stablehlo.ComparisonDirectionAttr(op.attributes["comparison_direction"]).value
                unsafe = CONSTANT * (direction == "LE"), CONSTANT * (direction == "GE")
                return self._arithmetic(op, operands, unsafe, CONSTANT if operands[0] & operands[1] & CONSTANT else 0)
            case "convert":  # XLA makes a select of a product with a bool, though 0 * inf is NaN.
                origins = operands[0] if _is_float(op.operands[0]) else operands[0] | CONSTANT
                return origins & _ANY if _is_complex(op.result) else origins
            case "maximum" | "minimum" | "select":
                left, right = operands[-2:]
                if name == "select" and operands[0] & CONSTANT:
                    return _union([left, right])
                return _union([left, right]) & ~(CONSTANT | BROADCAST) | left & right & (CONSTANT | BROADCAST)
            case "dot_general":
                return self._arithmetic(op, operands, *_ARITHMETIC["multiply"]) & _ANY if _sums_one_term(op) else 0
            case "convolution":
                return PRODUCT  # It may be of one term too.
            case "reduce" | "reduce_window" | "scatter" | "select_and_scatter" | "sort":
                return self._reduction(op, name, operands)
            case "concatenate" | "gather" | "pad":
                return _union(operands[: 1 if name == "gather" else None]) | BROADCAST
            case "dynamic_update_slice":
                return _union(operands[:2])
            case "optimization_barrier" | "custom_call":
                return 0
        if not _is_float(op.results[0]) or not any(map(_is_float, op.operands)):
            return CONSTANT | BROADCAST
        return _union(operands)

    def _reduction(self, op: Any, name: str, operands: Sequence[Origins]) -> Origins:
        body = list(op.regions[-1].blocks[0].operations)
        self._note_reducers(body)
        terms = math.prod(op.operands[0].type.shape) / max(math.prod(op.results[0].type.shape), 1)
        if body[0].operation.name == "stablehlo.add" and (name != "reduce" or terms <= _SHORT_SUM):
            for position, origins in enumerate(operands):
                self._hide(op, position, origins & PRODUCT)
        if name == "scatter":
            return _union([operands[0], operands[-1]]) | SCATTER
        return operands[0] & (_ANY if terms <= 1 else CONSTANT | BROADCAST)

    def _note_reducers(self, ops: Iterable[Any]) -> None:
        for op in ops:
            if op.operation.name == "func.call":
                self.reducers.add(callee := op.attributes["callee"].value)
                self._note_reducers(self.body(callee).operations)


def _scalar(kind: Any, value: int) -> Any:
    number = ir.IntegerAttr.get(kind, value) if isinstance(kind, ir.IntegerType) else ir.FloatAttr.get(kind, value)
    return stablehlo.constant(ir.DenseElementsAttr.get_splat(ir.RankedTensorType.get([], kind), number))


def _spread(scalar: Any, shape: Sequence[int]) -> Any:
    kind = ir.RankedTensorType.get(shape, scalar.type.element_type)
    return stablehlo.broadcast_in_dim(kind, scalar, ir.DenseI64ArrayAttr.get([])) if shape else scalar


def _times_hidden_one(value: Any) -> Any:
    kind = value.type
    if _is_complex(value):
        return stablehlo.complex(_times_hidden_one(stablehlo.real(value)), _times_hidden_one(stablehlo.imag(value)))
    one = stablehlo.OptimizationBarrierOp([_scalar(kind.element_type, 1)]).results[0]
    return stablehlo.multiply(value, _spread(one, kind.shape))


def _not_a_broadcast(divisor: Any, dividend: Any, dividend_origins: Origins) -> Any:
    """XLA multiplies by the rounded reciprocal of a broadcast divisor, which makes 41 / 41 less than 1.

    A product of two broadcasts is a broadcast again. So this selects on something that varies along every dimension.
    """
    shape, int32 = divisor.type.shape, ir.IntegerType.get_signless(32)
    if math.prod(shape) <= 1:
        return divisor
    unequal = stablehlo.ComparisonDirectionAttr.get("NE")
    if not dividend_origins & BROADCAST:  # Only a NaN is unequal to itself, and its quotient is NaN by any divisor.
        return stablehlo.select(stablehlo.compare(dividend, dividend, unequal), dividend, divisor)
    indices = [stablehlo.iota(ir.RankedTensorType.get(shape, int32), dim) for dim, size in enumerate(shape) if size > 1]
    always = stablehlo.compare(functools.reduce(stablehlo.or_, indices), _spread(_scalar(int32, -1), shape), unequal)
    return stablehlo.select(always, divisor, dividend)


def _by_parts(op: Any) -> Any:
    """A complex op as real ones. XLA takes `(z + w) - w` for `z`, and its own `z * conj(z)` is not quite real."""
    a, b, c, d = (part(value) for value in op.operands for part in (stablehlo.real, stablehlo.imag))
    if op.name != "stablehlo.multiply":
        combine = stablehlo.add if op.name == "stablehlo.add" else stablehlo.subtract
        return stablehlo.complex(combine(a, c), combine(b, d))
    ac, bd, ad, bc = (_times_hidden_one(stablehlo.multiply(*pair)) for pair in ((a, c), (b, d), (a, d), (b, c)))
    return stablehlo.complex(stablehlo.subtract(ac, bd), stablehlo.add(ad, bc))


def _rewrite(op: Any, hidden: Sequence[Origins]) -> None:
    for position, origins in enumerate(hidden):
        if origins & ~BROADCAST:
            op.operands[position] = _times_hidden_one(op.operands[position])
    if op.name == "stablehlo.divide" and hidden[1] & BROADCAST:
        op.operands[1] = _not_a_broadcast(op.operands[1], op.operands[0], hidden[0])
    elif op.name in _BY_PARTS and _is_complex(op.result):
        op.result.replace_all_uses_with(_by_parts(op))
        op.erase()


def _function_of(op: Any) -> str:
    while op.name != "func.func":
        op = op.parent
    return op.attributes["sym_name"].value


def keep_rounding(module: ir.Module) -> None:
    """Changes the module in place. On XLA:CPU it must be compiled with `workarounds.KEEP_BARRIERS`."""
    with module.context:
        analysis = _Analysis(module)
        analysis.call("main", [0] * len(analysis.body("main").arguments))
        for op, hidden in analysis.hidden.items():
            if not analysis.reducers or _function_of(op) not in analysis.reducers:
                with ir.InsertionPoint(op), op.location:
                    _rewrite(op, hidden)
