"""Dynamic sizes: from torch's symbols to the IR's, with the input axes that set them and the conditions on them."""

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import sympy
import torch

from opcarve.capture.failures import readable_guard
from opcarve.capture.model import Captured
from opcarve.errors import InputError
from opcarve.native.ir import index as indices
from opcarve.native.ir.building import Unsupported
from opcarve.native.ir.index import Index, Size, Symbolic
from opcarve.native.ir.values import Value, apply, constant, equal, ordered

UNBOUNDED = 2**31 - 1


@dataclass(frozen=True)
class Axis:
    """A dynamic axis of an input, whose length is `scale * size + offset`."""

    name: str
    size: Size
    scale: int
    offset: int

    def length(self, size: int) -> int:
        return self.scale * size + self.offset


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else sympy.sympify(size)


_INDEX_FUNCTIONS: dict[str, Callable[[Index, Index], Index]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": indices.maximum,
    "Min": indices.minimum,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "CeilDiv": indices.ceil_divide,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
}
_VALUE_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": functools.partial(apply, "maximum"),
    "Min": functools.partial(apply, "minimum"),
    "Equality": equal,
    "Unequality": lambda a, b: ~equal(a, b),
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "And": operator.and_,
    "Or": operator.or_,
}
_FLOAT_FUNCTIONS = {
    "IntTrueDiv": "div",
    "FloatTrueDiv": "div",
    "FloatPow": "pow",
    "Pow": "pow",
    "OpaqueUnaryFn_sqrt": "sqrt",
}


class Sizes:
    def __init__(self) -> None:
        self.axes: list[Axis] = []
        self.symbols: dict[sympy.Symbol, Index] = {}
        self.scalars: dict[sympy.Symbol, Value] = {}
        """Numbers read from tensors with `item()`."""

    def declare(
        self,
        name: str,
        traced: int | torch.SymInt,
        example: int,
        ranges: Mapping[Any, Any],
        asked: tuple[int, int] | None,
        twin: str | None,
    ) -> None:
        """Make `name` an axis that callers set. `twin` names an earlier axis that always has the same length."""
        expression = _expression(traced)
        symbol = next(iter(expression.free_symbols))
        scale, offset = expression.coeff(symbol), expression.subs(symbol, 0)
        if not (scale.is_Integer and offset.is_Integer and scale > 0 and expression == scale * symbol + offset):
            raise InputError(
                f"the size of {name} is {expression}, which a caller cannot set; give the axis a Dim of its own"
            )
        scale, offset = int(scale), int(offset)
        low, high = _limits(name, ranges.get(symbol), asked, scale, offset)
        same = next(
            (axis for axis in self.axes if axis.name == twin and (axis.scale, axis.offset) == (scale, offset)), None
        )
        slot = len({axis.size for axis in self.axes})
        size = self.symbols.setdefault(
            symbol, same.size if same else Size(slot, low, high, (example - offset) // scale)
        )
        assert isinstance(size, Size)
        self.axes.append(Axis(name, size, scale, offset))

    def index(self, size: Any) -> Index:
        return size if isinstance(size, int) else self._index(_expression(size))

    def _index(self, term: Any) -> Index:
        kind = type(term).__name__
        if term.is_Integer:
            return int(term)
        if term in self.symbols:
            return self.symbols[term]
        if kind in _INDEX_FUNCTIONS:
            operands = [self._index(each) for each in term.args]
            if "Div" in kind or "Mod" in kind:
                _require_positive(operands[1], term)
            return functools.reduce(_INDEX_FUNCTIONS[kind], operands)
        if kind in ("Pow", "PowByNatural") and term.args[1].is_Integer and term.args[1] > 0:
            return indices.product([self._index(term.args[0])] * int(term.args[1]))
        if kind in ("TruncToInt", "FloorToInt", "CeilToInt"):
            whole, ratio = self._ratio(term.args[0])
            divide = indices.ceil_divide if kind == "CeilToInt" else operator.floordiv
            if indices.at_most(0, whole * ratio.numerator):
                return divide(whole * ratio.numerator, ratio.denominator)
        if term.free_symbols - self.symbols.keys():
            raise Unsupported("a size that depends on the data is not supported")
        raise Unsupported(f"the size {term} is not supported")

    def _ratio(self, term: Any) -> tuple[Index, Fraction]:
        """A float expression as a size times a fraction, where floating point computes that without rounding."""
        kind = type(term).__name__
        if kind == "ToFloat":
            return self._index(term.args[0]), Fraction(1)
        if kind == "IntTrueDiv" and term.args[1].is_Integer:
            return self._index(term.args[0]), Fraction(1, int(term.args[1]))
        if kind == "Mul" and len(term.args) == 2 and term.args[0].is_Float:
            (whole, ratio), factor = self._ratio(term.args[1]), Fraction(float(term.args[0]))
            if ratio == 1 and factor.denominator <= 2**16:
                return whole, factor
        raise Unsupported(f"the size {term} is not supported")

    def scalar(self, number: Any) -> Index | float | Value:
        """A symbolic argument: an index where it is one, and a value otherwise."""
        term = _expression(number)
        if not term.free_symbols:
            return bool(term) if term.is_Boolean else int(term) if term.is_Integer else float(term)
        if isinstance(number, torch.SymInt) and term.free_symbols <= self.symbols.keys():
            return self._index(term)
        return self._value(term)

    def _value(self, term: Any) -> Value:
        kind = type(term).__name__
        if term in self.scalars:
            return self.scalars[term]
        if term.is_Float or (term.is_Rational and not term.is_Integer):
            return constant(float(term), torch.float64)
        if getattr(term, "is_integer", False) and term.free_symbols <= self.symbols.keys():
            return constant(self._index(term), torch.int64)
        operands = [self._value(each) for each in term.args]
        if kind in _FLOAT_FUNCTIONS:
            return apply(_FLOAT_FUNCTIONS[kind], *(each.to(torch.float64) for each in operands))
        if kind in ("ToFloat", "TruncToInt", "Not"):
            return (
                ~operands[0] if kind == "Not" else operands[0].to(torch.float64 if kind == "ToFloat" else torch.int64)
            )
        if kind not in _VALUE_FUNCTIONS:
            raise Unsupported(
                f"the number {term} is not supported" if term.args else "it uses a number that has no kernel"
            )
        dtype = functools.reduce(torch.promote_types, (each.dtype for each in operands))
        return functools.reduce(_VALUE_FUNCTIONS[kind], (each.to(dtype) for each in operands))

    def settle(self, traced: Any, real: Any) -> None:
        """Sizes and numbers that tracing could not know are known once their operator has been folded."""
        pairs = zip(traced.shape, real.shape, strict=True) if isinstance(traced, torch.Tensor) else [(traced, real)]
        for symbolic, number in pairs:
            if isinstance(symbolic, torch.SymInt) and _expression(symbolic).is_Symbol:
                self.symbols.setdefault(_expression(symbolic), number)
            elif isinstance(symbolic, torch.SymFloat | torch.SymBool):
                self.bind(symbolic, constant(number, torch.bool if isinstance(number, bool) else torch.float64))

    def bind(self, number: Any, value: Value) -> None:
        self.scalars[_expression(number)] = value


def _require_positive(divisor: Index, term: Any) -> None:
    if not indices.at_most(0, divisor):
        raise Unsupported(f"the size {term} is not supported")


def _limits(name: str, traced: Any, asked: tuple[int, int] | None, scale: int, offset: int) -> tuple[int, int]:
    """The range of a symbol. Tracing assumes that sizes are at least 2, and `capture/size_one.py` checks 1."""
    high = int(min(traced.upper, UNBOUNDED)) if traced is not None else UNBOUNDED
    low = int(traced.lower) if traced is not None else 1
    if low <= 2 and (asked or high == UNBOUNDED):
        low = 1
    if asked is None:
        return max(low, 1), high
    if scale * (low - 1) + offset >= asked[0] or scale * (high + 1) + offset <= asked[1]:
        allowed = f"{max(scale * low + offset, asked[0])}..{min(scale * high + offset, asked[1])}"
        raise InputError(f"the model's code holds only for {name}={allowed}; give --dynamic that range")
    return -((offset - asked[0]) // scale), (asked[1] - offset) // scale


def declare_inputs(captured: Captured, program: torch.export.ExportedProgram, traced: Mapping[str, Any]) -> Sizes:
    sizes = Sizes()
    for name, value in traced.items():
        given = captured.inputs[name]
        if isinstance(value, torch.SymInt) and _expression(value).free_symbols:
            sizes.declare(name, value, given, program.range_constraints, None, None)
        for axis, length in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
            if _expression(length).free_symbols:
                twin = f"{captured.linked[0]}:{axis}" if name in captured.linked else None
                asked = captured.ranges.get((name, axis))
                sizes.declare(f"{name}:{axis}", length, given.shape[axis], program.range_constraints, asked, twin)
    return sizes


_GUARD_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Not: operator.invert,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.LtE: ordered,
    ast.GtE: lambda a, b: ordered(b, a),
    ast.Lt: lambda a, b: ordered(a + 1, b),
    ast.Gt: lambda a, b: ordered(b + 1, a),
    ast.Eq: lambda a, b: ordered(a, b) & ordered(b, a),
    ast.NotEq: lambda a, b: ordered(a + 1, b) | ordered(b + 1, a),
}


def guard_condition(guard: str, shapes: Mapping[str, Any]) -> Value:
    """One of torch's guards as a condition on the sizes. `shapes` has each input's shape, or a number's index."""

    def name(node: ast.expr) -> str:
        match node:
            case ast.Subscript(ast.Name("L"), ast.Constant(key)):
                return str(key)
            case ast.Subscript(inner, ast.Constant(key)) | ast.Attribute(inner, key):
                return f"{name(inner)}_{key!s}"
        raise KeyError(guard)

    def read(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int(axis))):
                return shapes[name(tensor)][axis]
            case ast.BinOp(left, ast.Pow(), ast.Constant(int(power))) if power >= 0:
                return indices.product([read(left)] * power)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _GUARD_OPERATORS[type(op)](read(left), read(right))
            case ast.Compare(left, ops, rights):
                pairs = zip([left, *rights], ops, rights, strict=False)
                return functools.reduce(operator.and_, (read(ast.Compare(a, [op], [b])) for a, op, b in pairs))
            case ast.UnaryOp(op, operand):
                return _GUARD_OPERATORS[type(op)](read(operand))
            case ast.BoolOp(op, values):
                return functools.reduce(_GUARD_OPERATORS[type(op)], map(read, values))
            case ast.Call(ast.Name("max" | "min" as function), arguments):
                return functools.reduce(indices.maximum if function == "max" else indices.minimum, map(read, arguments))
        found = shapes[name(node)]
        if not isinstance(found, int | Symbolic):
            raise KeyError(guard)
        return found

    try:
        condition: Value = read(ast.parse(guard, mode="eval").body)
    except (KeyError, SyntaxError, TypeError) as error:
        raise InputError(
            f"the model's sizes must satisfy {readable_guard(guard)}, which a build cannot check; use fixed sizes"
        ) from error
    return condition
