"""Translate torch's symbolic sizes and numbers, which are sympy expressions, to the IR's indices and values.

torch has sympy classes of its own, such as `FloorDiv`. They are private, so an expression is told by its class's name.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

import sympy
import torch

from opcarve.common.torch_private.symbolic_sizes import limits_within
from opcarve.native.frontend.axes import expression_of
from opcarve.native.ir import index as indices
from opcarve.native.ir.building import Unsupported
from opcarve.native.ir.data_sizes import new_size, require, set_size
from opcarve.native.ir.formulas import rounded
from opcarve.native.ir.index import Index
from opcarve.native.ir.values import Value, apply, constant, equal, ordered, where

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
    "OpaqueUnaryFn_log2": "log2",
    "TruncToFloat": "trunc",
}
_ROUNDINGS = {"TruncToInt": "trunc", "FloorToInt": "floor", "CeilToInt": "ceil", "RoundToInt": "rint"}
_MAX_EXACT_DENOMINATOR = 2**16
"""A float factor with a larger denominator may be rounded when it multiplies a size."""


class Sizes:
    """Knows what each of torch's symbols stands for, at the point of the program that is being lowered."""

    def __init__(self, symbols: Mapping[sympy.Symbol, Index]) -> None:
        self.symbols: dict[sympy.Symbol, Index] = dict(symbols)
        """The symbols that are sizes."""
        self.scalars: dict[sympy.Symbol, Value] = {}
        """The numbers read from tensors with `item()`. One becomes a size when it is first needed as one."""
        self._layout_symbols: set[sympy.Symbol] = set()
        self._scalar_limits: dict[sympy.Symbol, tuple[int, int]] = {}

    @contextmanager
    def branch(self) -> Iterator[None]:
        """Forget afterwards the symbols that are bound inside, since that part of the program may not run."""
        symbols, scalars = dict(self.symbols), dict(self.scalars)
        yield
        self.symbols, self.scalars = symbols, scalars

    def _is_bound(self, expression: Any) -> bool:
        return expression in self.symbols or expression in self.scalars

    def _has_only_sizes(self, expression: Any) -> bool:
        return bool(expression.free_symbols <= self.symbols.keys())

    def unbound_symbols(self, traced: Any) -> list[sympy.Symbol]:
        """Return the symbols in a tensor's shape that its own operator has to find in the data."""
        shape = traced.shape if isinstance(traced, torch.Tensor) and not traced.is_nested else ()
        symbols = dict.fromkeys(symbol for size in shape for symbol in expression_of(size).free_symbols)
        return [symbol for symbol in symbols if not self._is_bound(symbol)]

    def note_layout(self, number: Any) -> None:
        """Note a stride or an offset of one of torch's views. One that depends on the data has no counterpart here."""
        self._layout_symbols |= {symbol for symbol in expression_of(number).free_symbols if not self._is_bound(symbol)}

    def is_of_layout(self, number: Any) -> bool:
        """Return whether a number depends on a stride or an offset that `note_layout` was given."""
        return not self._layout_symbols.isdisjoint(expression_of(number).free_symbols)

    def index(self, size: Any) -> Index:
        """Translate an int or a SymInt. If it is read from the data, this may add the step that sets it."""
        return size if isinstance(size, int) else self._index(expression_of(size))

    def scalar(self, number: Any) -> Index | float | Value:
        """Translate a symbolic argument: to a constant or an index where it is one, and to a value otherwise."""
        expression = expression_of(number)
        if not expression.free_symbols:
            if expression.is_Boolean:
                return bool(expression)
            return int(expression) if expression.is_Integer else float(expression)
        if isinstance(number, torch.SymInt) and (expression in self.symbols or self._has_only_sizes(expression)):
            return self._index(expression)
        return self._value(expression)

    def bind(self, number: Any, value: Value) -> None:
        """Bind the symbol that torch traced for a number to the value that the program computes for it."""
        expression = expression_of(number)
        if isinstance(number, int | torch.SymInt) and not isinstance(number, bool):
            if not expression.is_Symbol or self._is_bound(expression):
                # Tracing has taken it to equal something else, and then drops its own check of that.
                is_as_assumed = equal(value, self._value(expression))
                require(is_as_assumed, "a number that is read from the data is not the one assumed")
                return
            self._scalar_limits[expression] = limits_within(number, indices.UNBOUNDED)
        self.scalars[expression] = value

    def bind_results(self, traced: Any, result: Any) -> None:
        """Bind the sizes or the number that tracing could not know, from an operator's folded or lowered result."""
        pairs = zip(traced.shape, result.shape, strict=True) if isinstance(traced, torch.Tensor) else [(traced, result)]
        for symbolic, number in pairs:
            if self._is_size_symbol(symbolic):
                self.symbols.setdefault(expression_of(symbolic), number)
            elif isinstance(symbolic, torch.SymFloat | torch.SymBool):
                self.bind(symbolic, constant(number, torch.bool if isinstance(number, bool) else torch.float64))

    def stand_in(self, number: Any) -> None:
        """Bind the result of a refused call to a size that nothing sets, so that later calls get verdicts too."""
        if self._is_size_symbol(number):
            self.symbols.setdefault(expression_of(number), new_size(*limits_within(number, indices.UNBOUNDED)))

    def _is_size_symbol(self, number: Any) -> bool:
        if not isinstance(number, torch.SymInt):
            return False
        expression = expression_of(number)
        return bool(expression.is_Symbol) and expression not in self.scalars

    def _index(self, expression: Any) -> Index:
        kind = type(expression).__name__
        if expression.is_Integer:
            return int(expression)
        if expression in self.symbols:
            return self.symbols[expression]
        if expression in self.scalars and expression.is_integer:
            return self._size_from_data(expression, *self._scalar_limits[expression])
        if kind in _INDEX_FUNCTIONS:
            operands = [self._index(argument) for argument in expression.args]
            if "Div" in kind or "Mod" in kind:
                _require_positive(operands[1], expression)
            return functools.reduce(_INDEX_FUNCTIONS[kind], operands)
        if kind in ("Pow", "PowByNatural"):
            base, exponent = expression.args
            if exponent.is_Integer and exponent > 0:
                return indices.product([self._index(base)] * int(exponent))
        if kind == "Piecewise":
            if indices.depends_on_data(*map(self._index, expression.free_symbols)):
                return self._size_from_data(expression, -indices.UNBOUNDED, indices.UNBOUNDED)
            return rounded(self._value(expression).to(torch.float64))
        if kind in _ROUNDINGS:
            return self._rounded_index(kind, expression)
        if expression.args:
            raise Unsupported(f"the size {expression} is not supported")
        raise Unsupported("it uses a size that has no kernel")

    def _size_from_data(self, expression: Any, low: int, high: int) -> Index:
        """Add a step that computes an expression, checks its range and makes it a size."""
        size = new_size(low, high)
        set_size(size, self._value(expression))
        return self.symbols.setdefault(expression, size)

    def _rounded_index(self, kind: str, expression: Any) -> Index:
        """Translate a float that is rounded to a size, by integer arithmetic wherever that gives the same."""
        if not self._has_only_sizes(expression):
            return self._size_from_data(expression, -indices.UNBOUNDED, indices.UNBOUNDED)
        operand = expression.args[0]
        if kind != "RoundToInt" and (exact := self._exact_ratio(operand)):
            size, ratio = exact
            divide = indices.ceil_divide if kind == "CeilToInt" else operator.floordiv
            if indices.at_most(0, size * ratio.numerator):
                return divide(size * ratio.numerator, ratio.denominator)
        return rounded(apply(_ROUNDINGS[kind], self._value(operand).to(torch.float64)))

    def _exact_ratio(self, expression: Any) -> tuple[Index, Fraction] | None:
        """Return a float expression as a size times a fraction, if floating point computes that without rounding."""
        kind = type(expression).__name__
        if kind == "ToFloat":
            return self._index(expression.args[0]), Fraction(1)
        if kind not in ("IntTrueDiv", "Mul") or len(expression.args) != 2:
            return None
        left, right = expression.args
        if kind == "IntTrueDiv" and right.is_Integer:
            return self._index(left), Fraction(1, int(right))
        if kind == "Mul" and left.is_Float and (inner := self._exact_ratio(right)):
            size, ratio = inner
            factor = Fraction(float(left))
            if ratio == 1 and factor.denominator <= _MAX_EXACT_DENOMINATOR:
                return size, factor
        return None

    def _value(self, expression: Any) -> Value:
        kind = type(expression).__name__
        if expression in self.scalars:
            return self.scalars[expression]
        if expression.is_Boolean and not expression.args and not expression.is_Symbol:
            return constant(bool(expression), torch.bool)
        if kind == "Piecewise":
            return self._piecewise(expression)
        if expression.is_Float or (expression.is_Rational and not expression.is_Integer):
            return constant(float(expression), torch.float64)
        is_size = getattr(expression, "is_integer", False) and self._has_only_sizes(expression)
        if is_size or (kind in _INDEX_FUNCTIONS and kind not in _VALUE_FUNCTIONS):
            return constant(self._index(expression), torch.int64)

        operands = [self._value(argument) for argument in expression.args]
        if kind == "Not":
            return ~operands[0]
        if kind == "ToFloat":
            return operands[0].to(torch.float64)
        if kind == "TruncToInt":
            return operands[0].to(torch.int64)
        if kind in _ROUNDINGS:
            return apply(_ROUNDINGS[kind], operands[0].to(torch.float64)).to(torch.int64)
        if kind in _FLOAT_FUNCTIONS:
            return apply(_FLOAT_FUNCTIONS[kind], *(operand.to(torch.float64) for operand in operands))
        if kind in _VALUE_FUNCTIONS:
            dtype = functools.reduce(torch.promote_types, (operand.dtype for operand in operands))
            return functools.reduce(_VALUE_FUNCTIONS[kind], (operand.to(dtype) for operand in operands))
        if expression.args:
            raise Unsupported(f"the number {expression} is not supported")
        raise Unsupported("it uses a number that has no kernel")

    def _piecewise(self, expression: Any) -> Value:
        """Translate a list of (value, condition) cases. The last case's condition always holds."""
        cases = [(self._value(value), self._value(condition)) for value, condition in expression.args]
        result, _ = cases.pop()
        for value, condition in reversed(cases):
            dtype = torch.promote_types(value.dtype, result.dtype)
            result = where(condition, value.to(dtype), result.to(dtype))
        return result


def _require_positive(divisor: Index, expression: Any) -> None:
    """Refuse a divisor that may be negative, or check it at run time if it comes from the data."""
    if indices.depends_on_data(divisor):
        require(ordered(0, divisor), "a size is divided by a negative number that is read from the data")
    elif not indices.at_most(0, divisor):
        raise Unsupported(f"the size {expression} is not supported")
