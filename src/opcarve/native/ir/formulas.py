"""Formulas in the sizes alone: their values while building, and those that go through floating point."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from opcarve.native.ir.building import Unsupported
from opcarve.native.ir.index import Atom, Index, Maximum, Quotient, Remainder, Size, Sum, interval
from opcarve.native.ir.terms import Change, Term, walk
from opcarve.native.ir.values import Apply, Constant, Count, NonNegative, Value

_MONOTONIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rint": np.rint,
    "sqrt": np.sqrt,
    "log2": np.log2,
    "pow": np.power,
    "cast": lambda number: number,
}
"""Each is monotonic in every operand, except across zero."""
_FUNCTIONS: dict[str, Callable[..., Any]] = _MONOTONIC | {
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "where": np.where,
}
_WIDEST = 2**40
"""Stands for infinity among the ends of an interval."""


def evaluate(formula: Index | Value, size_of: Callable[[Size], Any]) -> Any:
    """What the generated C computes. `size_of` may give NumPy arrays, for many sets of sizes at once."""
    done: dict[Term, Any] = {}

    def of(term: Any) -> Any:
        if isinstance(term, int):
            return term
        if term not in done:
            done[term] = anew(term)
        return done[term]

    def anew(term: Term) -> Any:
        match term:
            case Size():
                return size_of(term)
            case Sum(terms):
                return sum(math.prod(map(of, monomial), start=scale) for monomial, scale in terms)
            case Quotient(a, b) | Remainder(a, b):
                divide = operator.floordiv if isinstance(term, Quotient) else operator.mod
                return divide(of(a), np.maximum(of(b), 1))
            case Maximum(a, b):
                return np.maximum(of(a), of(b))
            case Constant(number):
                return number
            case Count(inner) | Rounded(inner):
                return np.asarray(of(inner)).astype(np.int64)
            case NonNegative(index):
                return of(index) >= 0
            case Apply("cast", dtype, (inner,)):
                return np.asarray(of(inner)).astype(str(dtype).removeprefix("torch."))
            case Apply(name, _, operands) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(of, operands))
        raise Unsupported("a size is computed in a way that is not supported")

    with np.errstate(all="ignore"):
        return of(formula)


def _ends(value: Value) -> tuple[float, float]:
    if isinstance(value, Constant):
        return value.number, value.number
    if isinstance(value, Count):
        return interval(value.index)
    if not isinstance(value, Apply) or value.name not in _MONOTONIC:
        return -_WIDEST, _WIDEST
    operands = [_ends(each) for each in value.operands]
    if (value.name == "div" and operands[1][0] <= 0) or (value.name == "pow" and operands[0][0] < 0):
        return -_WIDEST, _WIDEST
    with np.errstate(all="ignore"):
        corners = [_MONOTONIC[value.name](*map(float, each)) for each in itertools.product(*operands)]
    return (min(corners), max(corners)) if np.isfinite(corners).all() else (-_WIDEST, _WIDEST)


@dataclass(frozen=True, eq=False)
class Rounded(Atom):
    """A size such as `int(0.7 * n)`, which no arithmetic on integers gives for every `n`."""

    value: Value
    """A whole number in float64."""

    def rebuilt(self, change: Change) -> Any:
        return rounded(change(self.value))

    @cached_property
    def interval(self) -> tuple[int, int]:
        low, high = _ends(self.value)
        return int(low), int(high)


def rounded(value: Value) -> Index:
    assert value.dtype == torch.float64
    if any(isinstance(term, Size) for term in walk(value)):
        return Rounded(value)
    return int(evaluate(value, lambda size: size.example))
