"""The values of the loop IR: what one element of a tensor is, as an expression."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch

from opcarve.native.ir import dtypes
from opcarve.native.ir.index import (
    Atom,
    Index,
    Symbolic,
    Var,
    at_most,
    depends_on_data,
    interval,
    loops,
    positions,
    terms_of,
    within,
)
from opcarve.native.ir.origins import Origin
from opcarve.native.ir.terms import Change, Term

_RESULTS = {
    "less": torch.bool,
    "less_equal": torch.bool,
    "equal": torch.bool,
    "sort_key": torch.int64,
    "float_of": torch.float32,
    "level": torch.uint8,
}
Combine = Literal["add", "mul", "maximum", "minimum"]


class Value(Term):
    """Arithmetic takes operands of one dtype; numbers and sizes adopt it. `==` is identity: use `equal`."""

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
    number: float
    of: torch.dtype

    @property
    def dtype(self) -> torch.dtype:
        return self.of


@dataclass(frozen=True, eq=False)
class Count(Value):
    """An index as a number."""

    index: Symbolic

    @property
    def dtype(self) -> torch.dtype:
        return torch.int64

    def rebuilt(self, change: Change) -> Any:
        return count(change(self.index))


@dataclass(frozen=True, eq=False)
class NonNegative(Value):
    index: Symbolic

    @property
    def dtype(self) -> torch.dtype:
        return torch.bool

    def rebuilt(self, change: Change) -> Any:
        return ordered(0, change(self.index))


@dataclass(frozen=True, eq=False)
class Apply(Value):
    """A primitive from `emit.primitives`, or a function of C's math library."""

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
    """Unlike `where`, this evaluates only the side that it takes, so the other may be out of range."""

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
    """`value` where `condition` holds. Elsewhere the run fails with `problem`, and 1 stands in until it stops."""

    condition: Value
    value: Value
    problem: str
    origin: Origin

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype


@dataclass(frozen=True, eq=False)
class Lookup(Atom):
    """An index that comes from data. One out of range fails the run, and 0 stands in until it stops."""

    value: Value
    size: Index
    wraps: bool
    """Negative values count from the end."""
    origin: Origin

    @property
    def interval(self) -> tuple[int, int]:
        return 0, max(interval(self.size)[1] - 1, 0)

    @property
    def largest(self) -> Index:
        return self.size - 1

    def rebuilt(self, change: Change) -> Any:
        return lookup(change(self.value), change(self.size), self.wraps, self.origin)


def constant(number: Operand, dtype: torch.dtype) -> Value:
    """A number, a size or a value in `dtype`, rounded or wrapped as torch converts it."""
    if isinstance(number, Value):
        return number.to(dtype)
    if isinstance(number, Symbolic):
        return Count(number).to(dtype)
    exact = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else torch.int64)
    return Constant(exact.to(dtype).item(), dtype)


def count(index: Index) -> Value:
    return constant(index, torch.int64)


def _as_index(value: Value) -> Index | None:
    if isinstance(value, Constant) and value.dtype == torch.int64:
        return int(value.number)
    return value.index if isinstance(value, Count) else None


def is_constant(value: Value, number: float) -> bool:
    return isinstance(value, Constant) and value.number == number


def _alike(operands: Sequence[Operand]) -> tuple[Value, ...]:
    found = {each.dtype for each in operands if isinstance(each, Value)}
    if len(found) != 1:
        raise TypeError(f"operands need one dtype, not {found}")
    return tuple(constant(each, *found) for each in operands)


def apply(name: str, *given: Operand) -> Value:
    operands = _alike(given)
    dtype = operands[0].dtype
    if dtype == torch.bool:
        name = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}.get(name, name)
    if len(operands) == 2:
        a, b = operands
        neutral = {"mul": 1, "and": True if dtype == torch.bool else -1, "or": 0}.get(name)
        if neutral is not None and (is_constant(a, neutral) or is_constant(b, neutral)):
            return b if is_constant(a, neutral) else a
        i, j = _as_index(a), _as_index(b)
        if i is not None and j is not None and name in ("add", "sub", "mul"):
            exact = i + j if name == "add" else i - j if name == "sub" else i * j
            if max(map(abs, interval(exact))) < 2**62:
                return count(exact)
    if name == "level" and (stored := codes_in(operands[0])) is not None:
        return stored
    if name in ("real", "imag", "complex"):
        return Apply(name, dtype.to_complex() if name == "complex" else dtype.to_real(), operands)
    return Apply(name, _RESULTS.get(name, dtype), operands)


def codes_in(value: Value) -> Value | None:
    """The bytes, if `value` is bytes as floats. `apply("level", x)` is the way back, for whole numbers that fit."""
    is_cast = isinstance(value, Apply) and value.name == "cast" and value.dtype == torch.float32
    return (
        value.operands[0] if isinstance(value, Apply) and is_cast and value.operands[0].dtype == torch.uint8 else None
    )


def equal(a: Operand, b: Operand) -> Value:
    return apply("equal", a, b)


def is_nan(x: Value) -> Value:
    return ~equal(x, x) if x.dtype.is_floating_point else constant(False, torch.bool)


def where(condition: Value, then: Operand, otherwise: Operand) -> Value:
    a, b = _alike((then, otherwise))
    if isinstance(condition, Constant):
        return a if condition.number else b
    return Apply("where", a.dtype, (condition, a, b))


def branch(condition: Value, then: Operand, otherwise: Operand) -> Value:
    a, b = _alike((then, otherwise))
    if isinstance(condition, Constant):
        return a if condition.number else b
    return Branch(condition, a, b)


def ordered(a: Index, b: Index) -> Value:
    """Whether a <= b."""
    gap = b - a
    if isinstance(gap, int) or at_most(0, gap) or at_most(gap, -1):
        return constant(at_most(0, gap), torch.bool)
    return NonNegative(gap)


def inside(index: Sequence[Index], shape: Sequence[Index]) -> Value:
    holds = constant(True, torch.bool)
    for position, size in zip(index, shape, strict=True):
        holds = holds & ordered(0, position) & ordered(position, size - 1)
    return holds


def lookup(value: Value, size: Index, wraps: bool, origin: Origin) -> Index:
    value = value.to(torch.int64)
    known = _as_index(value)
    return known if known is not None and within(known, size) else Lookup(value, size, wraps, origin)


def lookups_in_empty(index: Sequence[Index]) -> list[Lookup]:
    """The lookups in an index whose axis the data may leave empty."""
    atoms = dict.fromkeys(atom for position in index for monomial in terms_of(position) for atom in monomial)
    return [
        each for each in atoms if isinstance(each, Lookup) and depends_on_data(each.size) and not at_most(1, each.size)
    ]


def identity(combine: Combine, dtype: torch.dtype) -> Value:
    low, high = dtypes.extremes(dtype)
    return constant({"add": 0, "mul": 1, "maximum": low, "minimum": high}[combine], dtype)


def reduce(combine: Combine, shape: Sequence[Index], element: Callable[..., Value]) -> Value:
    """Combine `element(*index)` over a shape."""
    variables = loops(shape)
    body = element(*positions(variables))
    if 0 in shape:
        return identity(combine, body.dtype)
    kept = tuple(variable for variable in variables if variable.extent != 1)
    return Reduce(combine, kept, body) if kept else body
