"""Dynamic sizes and numbers: from torch's symbols to the IR's."""

import functools
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import sympy
import torch

from opcarve.native.frontend.axes import expression_of
from opcarve.native.ir import index as indices
from opcarve.native.ir.building import Unsupported
from opcarve.native.ir.formulas import rounded
from opcarve.native.ir.index import Index
from opcarve.native.ir.values import Value, apply, constant, equal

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


class Sizes:
    def __init__(self, symbols: Mapping[sympy.Symbol, Index]) -> None:
        self.symbols: dict[sympy.Symbol, Index] = dict(symbols)
        self.scalars: dict[sympy.Symbol, Value] = {}
        """Numbers read from tensors with `item()`."""

    def index(self, size: Any) -> Index:
        return size if isinstance(size, int) else self._index(expression_of(size))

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
        if term.free_symbols - self.symbols.keys():
            raise Unsupported("a size that depends on the data is not supported")
        if kind not in _ROUNDINGS:
            raise Unsupported(f"the size {term} is not supported")
        if kind != "RoundToInt" and (exact := self._ratio(term.args[0])):
            whole, ratio = exact
            divide = indices.ceil_divide if kind == "CeilToInt" else operator.floordiv
            if indices.at_most(0, whole * ratio.numerator):
                return divide(whole * ratio.numerator, ratio.denominator)
        return rounded(apply(_ROUNDINGS[kind], self._value(term.args[0]).to(torch.float64)))

    def _ratio(self, term: Any) -> tuple[Index, Fraction] | None:
        """A float expression as a size times a fraction, if floating point computes that without rounding."""
        kind = type(term).__name__
        if kind == "ToFloat":
            return self._index(term.args[0]), Fraction(1)
        if kind == "IntTrueDiv" and term.args[1].is_Integer:
            return self._index(term.args[0]), Fraction(1, int(term.args[1]))
        if kind == "Mul" and len(term.args) == 2 and term.args[0].is_Float and (inner := self._ratio(term.args[1])):
            (whole, ratio), factor = inner, Fraction(float(term.args[0]))
            if ratio == 1 and factor.denominator <= 2**16:
                return whole, factor
        return None

    def scalar(self, number: Any) -> Index | float | Value:
        """A symbolic argument: an index where it is one, and a value otherwise."""
        term = expression_of(number)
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
            if isinstance(symbolic, torch.SymInt) and expression_of(symbolic).is_Symbol:
                self.symbols.setdefault(expression_of(symbolic), number)
            elif isinstance(symbolic, torch.SymFloat | torch.SymBool):
                self.bind(symbolic, constant(number, torch.bool if isinstance(number, bool) else torch.float64))

    def bind(self, number: Any, value: Value) -> None:
        self.scalars[expression_of(number)] = value


def _require_positive(divisor: Index, term: Any) -> None:
    if not indices.at_most(0, divisor):
        raise Unsupported(f"the size {term} is not supported")
