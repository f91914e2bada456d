"""Formulas in the sizes alone: evaluating them while building, and sizes that go through floating point."""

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
from opcarve.native.ir.dtypes import name_of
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
"""The primitives that are monotonic in every operand, except across zero."""
_FUNCTIONS: dict[str, Callable[..., Any]] = _MONOTONIC | {
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "where": np.where,
}
_NO_BOUNDS = -(2**40), 2**40
"""The interval of a value of which nothing is known. It is finite, so that index arithmetic can use it."""


def evaluate(formula: Index | Value, size_of: Callable[[Size], Any]) -> Any:
    """Return what the generated C computes for a formula. `size_of` may give NumPy arrays, for many points at once."""
    results: dict[Term, Any] = {}

    def value_of(term: Any) -> Any:
        if isinstance(term, int):
            return term
        if term not in results:
            results[term] = computed(term)
        return results[term]

    def computed(term: Term) -> Any:
        match term:
            case Size():
                return size_of(term)
            case Sum(terms):
                return sum(math.prod(map(value_of, monomial), start=scale) for monomial, scale in terms)
            case Quotient(a, b) | Remainder(a, b):
                divide = operator.floordiv if isinstance(term, Quotient) else operator.mod
                return divide(value_of(a), np.maximum(value_of(b), 1))
            case Maximum(a, b):
                return np.maximum(value_of(a), value_of(b))
            case Constant(number):
                return number
            case Count(inner) | Rounded(inner):
                return np.asarray(value_of(inner)).astype(np.int64)
            case NonNegative(index):
                return value_of(index) >= 0
            case Apply("cast", dtype, (inner,)):
                return np.asarray(value_of(inner)).astype(name_of(dtype))
            case Apply(name, _, operands) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(value_of, operands))
        raise Unsupported("a size is computed in a way that is not supported")

    with np.errstate(all="ignore"):
        return value_of(formula)


def _bounds(value: Value) -> tuple[float, float]:
    """Return a lower and an upper bound on a value. A monotonic function has them at its operands' bounds."""
    if isinstance(value, Constant):
        return value.number, value.number
    if isinstance(value, Count):
        return interval(value.index)
    if not isinstance(value, Apply) or value.name not in _MONOTONIC:
        return _NO_BOUNDS
    operands = [_bounds(operand) for operand in value.operands]
    lows = [low for low, _ in operands]
    crosses_zero = (value.name == "div" and lows[1] <= 0) or (value.name == "pow" and lows[0] < 0)
    if crosses_zero:
        return _NO_BOUNDS
    with np.errstate(all="ignore"):
        extremes = [_MONOTONIC[value.name](*map(float, corner)) for corner in itertools.product(*operands)]
    return (min(extremes), max(extremes)) if np.isfinite(extremes).all() else _NO_BOUNDS


@dataclass(frozen=True, eq=False)
class Rounded(Atom):
    """A size such as `int(0.7 * n)`, which no arithmetic on integers gives for every `n`."""

    value: Value
    """A whole number in float64."""

    def rebuilt(self, change: Change) -> Any:
        return rounded(change(self.value))

    @cached_property
    def interval(self) -> tuple[int, int]:
        low, high = _bounds(self.value)
        return int(low), int(high)


def rounded(value: Value) -> Index:
    """Return a whole number in float64, which depends on sizes alone, as an index."""
    assert value.dtype == torch.float64
    if any(isinstance(term, Size) for term in walk(value)):
        return Rounded(value)
    return int(evaluate(value, lambda size: size.example))
