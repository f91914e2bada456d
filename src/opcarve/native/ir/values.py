"""Values: expressions that give one element of a tensor.

Make them with the functions and operators here, which fold constants, and not with the classes themselves.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch

from opcarve.native.ir import dtypes
from opcarve.native.ir.index import (
    Index,
    Symbolic,
    Var,
    at_most,
    interval,
    loops,
    positions,
)
from opcarve.native.ir.origins import Origin
from opcarve.native.ir.terms import Change, Term

_RESULT_DTYPES = {
    "less": torch.bool,
    "less_equal": torch.bool,
    "equal": torch.bool,
    "sort_key": torch.int64,
    "float_of": torch.float32,
    "to_code": torch.uint8,
}
"""The primitives whose result does not have their operands' dtype."""
_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}
_ON_INDICES = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_MAX_FOLDED_INDEX = 2**62
"""Index arithmetic is exact, and int64 wraps around. They agree where the result is smaller than this."""

Combine = Literal["add", "mul", "maximum", "minimum"]
"""The primitives that a reduction can be over."""


class Value(Term):
    """A scalar expression with a dtype.

    Its operators take values of one dtype, which numbers and sizes adopt. `==` tests identity, so compare with `equal`.
    """

    @property
    def dtype(self) -> torch.dtype:
        raise NotImplementedError

    def to(self, dtype: torch.dtype) -> Value:
        if self.dtype == dtype:
            return self
        if isinstance(self, Constant):
            return constant(self.number, dtype)
        return Apply("cast", dtype, (self,))

    def __add__(self, other: Operand) -> Value:
        return apply("add", self, other)

    def __radd__(self, other: float) -> Value:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Value:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> Value:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return apply("div", other, self)

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __lt__(self, other: Operand) -> Value:
        return apply("less", self, other)

    def __le__(self, other: Operand) -> Value:
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> Value:
        return apply("less", other, self)

    def __ge__(self, other: Operand) -> Value:
        return apply("less_equal", other, self)

    def __and__(self, other: Operand) -> Value:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return apply("xor", self, other)

    def __invert__(self) -> Value:
        return apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the model runs; use `where`")


Operand: TypeAlias = Value | float | Symbolic


@dataclass(frozen=True, eq=False)
class Constant(Value):
    """A number that its dtype holds exactly."""

    number: float
    result: torch.dtype

    @property
    def dtype(self) -> torch.dtype:
        return self.result


@dataclass(frozen=True, eq=False)
class Count(Value):
    """An index used as an int64."""

    index: Symbolic

    @property
    def dtype(self) -> torch.dtype:
        return torch.int64

    def rebuilt(self, change: Change) -> Any:
        return count(change(self.index))


@dataclass(frozen=True, eq=False)
class NonNegative(Value):
    """The condition `index >= 0`, which is the form that every comparison of indices takes."""

    index: Symbolic

    @property
    def dtype(self) -> torch.dtype:
        return torch.bool

    def rebuilt(self, change: Change) -> Any:
        return ordered(0, change(self.index))


@dataclass(frozen=True, eq=False)
class Apply(Value):
    """A call of a primitive from emit/primitives.py, or of a function of C's math library."""

    name: str
    result: torch.dtype
    operands: tuple[Value, ...]

    @property
    def dtype(self) -> torch.dtype:
        return self.result

    def rebuilt(self, change: Change) -> Any:
        operands = change(self.operands)
        if self.name == "where":
            return where(*operands)
        return operands[0].to(self.result) if self.name == "cast" else apply(self.name, *operands)


@dataclass(frozen=True, eq=False)
class Branch(Value):
    """A choice that, unlike `where`, evaluates only the side that it takes. So the other may read out of range."""

    condition: Value
    then: Value
    otherwise: Value

    @property
    def dtype(self) -> torch.dtype:
        return self.then.dtype

    def rebuilt(self, change: Change) -> Any:
        return branch(*change((self.condition, self.then, self.otherwise)))


@dataclass(frozen=True, eq=False)
class Reduce(Value):
    """The combination of `body` over every value of some loop variables."""

    combine: Combine
    variables: tuple[Var, ...]
    body: Value

    @property
    def dtype(self) -> torch.dtype:
        return self.body.dtype

    def free_variables(self) -> frozenset[Any]:
        return self.body.free.difference(self.variables)


@dataclass(frozen=True, eq=False)
class Checked(Value):
    """A value that must meet a condition. If not, the run fails with `problem`, and 1 stands in until it stops."""

    condition: Value
    value: Value
    problem: str
    origin: Origin

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype


def constant(number: Operand, dtype: torch.dtype) -> Value:
    """Return a number, a size or a value in `dtype`, rounded or wrapped as torch converts it."""
    if isinstance(number, Value):
        return number.to(dtype)
    if isinstance(number, Symbolic):
        return Count(number).to(dtype)
    exact = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else torch.int64)
    return Constant(exact.to(dtype).item(), dtype)


def count(index: Index) -> Value:
    """Return an index as an int64 value."""
    return constant(index, torch.int64)


def as_index(value: Value) -> Index | None:
    """Return the index that a value is the `count` of, if there is one."""
    if isinstance(value, Constant) and value.dtype == torch.int64:
        return int(value.number)
    return value.index if isinstance(value, Count) else None


def is_constant(value: Value, number: float) -> bool:
    return isinstance(value, Constant) and value.number == number


def _in_one_dtype(operands: Sequence[Operand]) -> tuple[Value, ...]:
    """Convert the numbers and sizes among some operands to the dtype that all the values among them have."""
    value_dtypes = {operand.dtype for operand in operands if isinstance(operand, Value)}
    if len(value_dtypes) != 1:
        raise TypeError(f"operands need one dtype, not {value_dtypes}")
    (dtype,) = value_dtypes
    return tuple(constant(operand, dtype) for operand in operands)


def _simplified(name: str, a: Value, b: Value) -> Value | None:
    """Return a binary operation in a simpler form, if it has a neutral operand or is arithmetic on indices."""
    neutral = {"mul": 1, "and": True if a.dtype == torch.bool else -1, "or": 0}.get(name)
    if neutral is not None and is_constant(a, neutral):
        return b
    if neutral is not None and is_constant(b, neutral):
        return a
    if name == "and" and is_constant(a, 0) and is_constant(b, 0):
        return a
    left, right = as_index(a), as_index(b)
    if left is not None and right is not None and name in _ON_INDICES:
        exact = _ON_INDICES[name](left, right)
        if max(map(abs, interval(exact))) < _MAX_FOLDED_INDEX:
            return count(exact)
    return None


def apply(name: str, *arguments: Operand) -> Value:
    """Return a primitive, or a function of C's math library, applied to operands of one dtype."""
    operands = _in_one_dtype(arguments)
    dtype = operands[0].dtype
    if dtype == torch.bool:
        name = _ON_BOOLS.get(name, name)
    if len(operands) == 2 and (simpler := _simplified(name, *operands)) is not None:
        return simpler
    if name == "to_code" and (codes := codes_in(operands[0])) is not None:
        return codes
    if name in ("real", "imag"):
        return Apply(name, dtype.to_real(), operands)
    if name == "complex":
        return Apply(name, dtype.to_complex(), operands)
    return Apply(name, _RESULT_DTYPES.get(name, dtype), operands)


def codes_in(value: Value) -> Value | None:
    """Return the uint8 codes, if `value` is such codes cast to float32.

    `apply("to_code", x)` is the way back, for whole numbers from 0 to 255.
    """
    match value:
        case Apply("cast", torch.float32, (codes,)) if codes.dtype == torch.uint8:
            return codes
    return None


def equal(a: Operand, b: Operand) -> Value:
    return apply("equal", a, b)


def is_nan(x: Value) -> Value:
    return ~equal(x, x) if x.dtype.is_floating_point else constant(False, torch.bool)


def where(condition: Value, then: Operand, otherwise: Operand) -> Value:
    """Choose between two values, both of which are evaluated."""
    a, b = _in_one_dtype((then, otherwise))
    if isinstance(condition, Constant):
        return a if condition.number else b
    return Apply("where", a.dtype, (condition, a, b))


def branch(condition: Value, then: Operand, otherwise: Operand) -> Value:
    """Choose between two values, of which only the chosen one is evaluated."""
    a, b = _in_one_dtype((then, otherwise))
    if isinstance(condition, Constant):
        return a if condition.number else b
    return Branch(condition, a, b)


def ordered(a: Index, b: Index) -> Value:
    """Return the condition `a <= b`, as a constant if the indices' ranges decide it."""
    difference = b - a
    if at_most(0, difference):
        return constant(True, torch.bool)
    if isinstance(difference, int) or at_most(difference, -1):
        return constant(False, torch.bool)
    return NonNegative(difference)


def same(a: Index, b: Index) -> Value:
    """Return the condition that two indices are equal."""
    return ordered(a, b) & ordered(b, a)


def inside(index: Sequence[Index], shape: Sequence[Index]) -> Value:
    """Return the condition that an index is in range on every axis."""
    holds = constant(True, torch.bool)
    for position, size in zip(index, shape, strict=True):
        holds = holds & ordered(0, position) & ordered(position, size - 1)
    return holds


def identity(combine: Combine, dtype: torch.dtype) -> Value:
    """Return the value that a reduction starts from."""
    lowest, highest = dtypes.extremes(dtype)
    return constant({"add": 0, "mul": 1, "maximum": lowest, "minimum": highest}[combine], dtype)


def reduce(combine: Combine, shape: Sequence[Index], element: Callable[..., Value]) -> Value:
    """Combine `element(*index)` over every index of a shape."""
    variables = loops(shape)
    body = element(*positions(variables))
    if 0 in shape:
        return identity(combine, body.dtype)
    kept = tuple(variable for variable in variables if variable.extent != 1)
    return Reduce(combine, kept, body) if kept else body
