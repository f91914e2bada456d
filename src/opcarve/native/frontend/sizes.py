"""Dynamic sizes and numbers: from torch's symbols to the IR's."""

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


class Sizes:
    def __init__(self, symbols: Mapping[sympy.Symbol, Index]) -> None:
        self.symbols: dict[sympy.Symbol, Index] = dict(symbols)
        self.scalars: dict[sympy.Symbol, Value] = {}
        """Numbers read from tensors with `item()`. One becomes a size when it is first needed as one."""
        self._of_layouts: set[sympy.Symbol] = set()
        self._limits: dict[sympy.Symbol, tuple[int, int]] = {}

    @contextmanager
    def branch(self) -> Iterator[None]:
        """What is set in a part that may not run is unknown after it."""
        before = dict(self.symbols), dict(self.scalars)
        yield
        self.symbols, self.scalars = before

    def open_in(self, traced: Any) -> list[sympy.Symbol]:
        """The symbols in a tensor's shape that its own operator has to find in the data."""
        shape = traced.shape if isinstance(traced, torch.Tensor) and not traced.is_nested else ()
        symbols = dict.fromkeys(symbol for size in shape for symbol in expression_of(size).free_symbols)
        return [each for each in symbols if each not in self.symbols and each not in self.scalars]

    def note_layout(self, number: Any) -> None:
        """A stride or an offset of one of torch's views. Those that depend on the data have no counterpart here."""
        self._of_layouts |= expression_of(number).free_symbols - self.symbols.keys() - self.scalars.keys()

    def is_of_layout(self, number: Any) -> bool:
        return not self._of_layouts.isdisjoint(expression_of(number).free_symbols)

    def index(self, size: Any) -> Index:
        return size if isinstance(size, int) else self._index(expression_of(size))

    def _index(self, term: Any) -> Index:
        kind = type(term).__name__
        if term.is_Integer:
            return int(term)
        if term in self.symbols:
            return self.symbols[term]
        if term in self.scalars and term.is_integer:
            self.symbols[term] = size = new_size(*self._limits[term])
            set_size(size, self.scalars[term])
            return size
        if kind in _INDEX_FUNCTIONS:
            operands = [self._index(each) for each in term.args]
            if "Div" in kind or "Mod" in kind:
                _require_positive(operands[1], term)
            return functools.reduce(_INDEX_FUNCTIONS[kind], operands)
        if kind in ("Pow", "PowByNatural") and term.args[1].is_Integer and term.args[1] > 0:
            return indices.product([self._index(term.args[0])] * int(term.args[1]))
        if kind not in (*_ROUNDINGS, "Piecewise"):
            raise Unsupported(f"the size {term} is not supported" if term.args else "it uses a size that has no kernel")
        if kind == "Piecewise" and not indices.depends_on_data(*map(self._index, term.free_symbols)):
            return rounded(self._value(term).to(torch.float64))
        if kind == "Piecewise" or term.free_symbols - self.symbols.keys():
            size = new_size(-indices.UNBOUNDED, indices.UNBOUNDED)
            set_size(size, self._value(term))
            return self.symbols.setdefault(term, size)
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
        if isinstance(number, torch.SymInt) and (term in self.symbols or term.free_symbols <= self.symbols.keys()):
            return self._index(term)
        return self._value(term)

    def _value(self, term: Any) -> Value:
        kind = type(term).__name__
        if term in self.scalars:
            return self.scalars[term]
        if term.is_Boolean and not term.args and not term.is_Symbol:
            return constant(bool(term), torch.bool)
        if kind == "Piecewise":
            *earlier, (chosen, _) = ((self._value(value), self._value(condition)) for value, condition in term.args)
            for value, condition in reversed(earlier):
                dtype = torch.promote_types(value.dtype, chosen.dtype)
                chosen = where(condition, value.to(dtype), chosen.to(dtype))
            return chosen
        if term.is_Float or (term.is_Rational and not term.is_Integer):
            return constant(float(term), torch.float64)
        if getattr(term, "is_integer", False) and term.free_symbols <= self.symbols.keys():
            return constant(self._index(term), torch.int64)
        if kind in _INDEX_FUNCTIONS.keys() - _VALUE_FUNCTIONS.keys():
            return constant(self._index(term), torch.int64)
        operands = [self._value(each) for each in term.args]
        if kind in _ROUNDINGS.keys() - {"TruncToInt"}:
            return apply(_ROUNDINGS[kind], operands[0].to(torch.float64)).to(torch.int64)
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
        """Sizes and numbers that tracing could not know are known once their operator has been folded or lowered."""
        pairs = zip(traced.shape, real.shape, strict=True) if isinstance(traced, torch.Tensor) else [(traced, real)]
        for symbolic, number in pairs:
            if isinstance(symbolic, torch.SymInt):
                if (term := expression_of(symbolic)).is_Symbol and term not in self.scalars:
                    self.symbols.setdefault(term, number)
            elif isinstance(symbolic, torch.SymFloat | torch.SymBool):
                self.bind(symbolic, constant(number, torch.bool if isinstance(number, bool) else torch.float64))

    def stand_in(self, number: Any) -> None:
        """For the result of a refused call, so that the calls after it are judged too."""
        if isinstance(number, torch.SymInt) and (term := expression_of(number)).is_Symbol and term not in self.scalars:
            self.symbols.setdefault(term, new_size(*limits_within(number, indices.UNBOUNDED)))

    def bind(self, number: Any, value: Value) -> None:
        term = expression_of(number)
        if isinstance(number, int | torch.SymInt) and not isinstance(number, bool):
            if not term.is_Symbol or term in self.symbols or term in self.scalars:
                # Tracing has taken it to equal something else, and then drops its own check of that.
                require(equal(value, self._value(term)), "a number that is read from the data is not the one assumed")
                return
            self._limits[term] = limits_within(number, indices.UNBOUNDED)
        self.scalars[term] = value


def _require_positive(divisor: Index, term: Any) -> None:
    if indices.depends_on_data(divisor):
        require(ordered(0, divisor), "a size is divided by a negative number that is read from the data")
    elif not indices.at_most(0, divisor):
        raise Unsupported(f"the size {term} is not supported")
