"""Sizes and indices: integer polynomials over loop variables, dynamic sizes, and their quotients and remainders.

A constant is a plain int. Division simplifies by the ranges of the variables, which is what turns a chain of views
back into one strided access; sympy does not do that, so it is used only to read torch's sizes.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from opcarve.native.ir.terms import Change, Term, rewrite, substitute, walk

Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "dict[Monomial, int]"

UNBOUNDED = 2**31 - 1
"""The upper end of a size that has none of its own."""


class Symbolic(Term):
    @property
    def interval(self) -> tuple[int, int]:
        """The least and the greatest value that it can take, or wider."""
        raise NotImplementedError

    def __add__(self, other: Index) -> Index:
        return total((self, other))

    def __mul__(self, other: Index) -> Index:
        product: Terms = {}
        for left, a in terms_of(self).items():
            for right, b in terms_of(other).items():
                monomial = tuple(sorted(left + right, key=lambda atom: atom.serial))
                product[monomial] = product.get(monomial, 0) + a * b
        return _from_terms(product)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, other: Index) -> Index:
        return divide(self, other)[0]

    def __rfloordiv__(self, other: Index) -> Index:
        return divide(other, self)[0]

    def __mod__(self, other: Index) -> Index:
        return divide(self, other)[1]

    def __rmod__(self, other: Index) -> Index:
        return divide(other, self)[1]


Index: TypeAlias = int | Symbolic


class Atom(Symbolic):
    @property
    def largest(self) -> Index:
        """An upper bound in terms of dynamic sizes alone."""
        return self.interval[1] if self.free else self


@dataclass(frozen=True, eq=False)
class Var(Atom):
    """A loop variable, from 0 up to `extent`."""

    extent: Index
    identity: object

    def free_variables(self) -> frozenset[Any]:
        return frozenset([self])

    @property
    def interval(self) -> tuple[int, int]:
        return 0, max(interval(self.extent)[1] - 1, 0)

    @property
    def largest(self) -> Index:
        return self.extent - 1


@dataclass(frozen=True, eq=False)
class Size(Atom):
    """A size that the caller sets before a run."""

    slot: int
    low: int
    high: int
    example: int

    @property
    def interval(self) -> tuple[int, int]:
        return self.low, self.high


@dataclass(frozen=True, eq=False)
class DataSize(Size):
    """A size that a step of the run sets. Its `example` is a guess, good only for choosing between ways to compute."""

    cell: Any
    """The buffer that holds it. Kernels read it as they read any other, so layers that are alike share their code."""


@dataclass(frozen=True, eq=False)
class Quotient(Atom):
    """Rounded down. The divisor is positive."""

    dividend: Index
    divisor: Index

    def rebuilt(self, change: Change) -> Any:
        return change(self.dividend) // change(self.divisor)

    @cached_property
    def interval(self) -> tuple[int, int]:
        ends = [a // max(b, 1) for a in interval(self.dividend) for b in interval(self.divisor)]
        return min(ends), max(ends)

    @property
    def largest(self) -> Index:
        return -_least(-self.dividend) // self.divisor if self.free and not free(self.divisor) else super().largest


@dataclass(frozen=True, eq=False)
class Remainder(Atom):
    dividend: Index
    divisor: Index

    def rebuilt(self, change: Change) -> Any:
        return change(self.dividend) % change(self.divisor)

    @property
    def interval(self) -> tuple[int, int]:
        return 0, max(interval(self.divisor)[1] - 1, 0)

    @property
    def largest(self) -> Index:
        return self.divisor - 1 if self.free and not free(self.divisor) else super().largest


@dataclass(frozen=True, eq=False)
class Maximum(Atom):
    left: Index
    right: Index

    def rebuilt(self, change: Change) -> Any:
        return maximum(change(self.left), change(self.right))

    @cached_property
    def interval(self) -> tuple[int, int]:
        (a, b), (c, d) = interval(self.left), interval(self.right)
        return max(a, c), max(b, d)


@dataclass(frozen=True, eq=False)
class Sum(Symbolic):
    terms: tuple[tuple[Monomial, int], ...]

    def rebuilt(self, change: Change) -> Any:
        return total(product((coefficient, *change(monomial))) for monomial, coefficient in self.terms)

    @cached_property
    def interval(self) -> tuple[int, int]:
        low = high = 0
        for monomial, coefficient in self.terms:
            ends = [coefficient]
            for atom in monomial:
                ends = [a * b for a in (min(ends), max(ends)) for b in atom.interval]
            low, high = low + min(ends), high + max(ends)
        return low, high


def loop(extent: Index) -> Var:
    return Var(extent, object())


def loops(shape: Iterable[Index]) -> tuple[Var, ...]:
    return tuple(map(loop, shape))


def positions(variables: Iterable[Var]) -> tuple[Index, ...]:
    """The variables as indices: one that has a single value is 0."""
    return tuple(0 if variable.extent == 1 else variable for variable in variables)


def terms_of(index: Index) -> Terms:
    if isinstance(index, Sum):
        return dict(index.terms)
    if isinstance(index, Atom):
        return {(index,): 1}
    if not isinstance(index, int):
        raise TypeError(f"{index!r} is not an index")
    return {(): index} if index else {}


def _from_terms(terms: Terms) -> Index:
    kept = sorted((each for each in terms.items() if each[1]), key=lambda each: [atom.serial for atom in each[0]])
    match kept:
        case []:
            return 0
        case [((), constant)]:
            return constant
        case [((atom,), 1)]:
            return atom
    return Sum(tuple(kept))


def total(indices: Iterable[Index]) -> Index:
    terms: Terms = {}
    for index in indices:
        for monomial, coefficient in terms_of(index).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
    return _from_terms(terms)


def product(indices: Iterable[Index]) -> Index:
    result: Index = 1
    for index in indices:
        result = result * index
    return result


def free(index: Index) -> frozenset[Var]:
    return frozenset() if isinstance(index, int) else index.free


def depends_on_data(*indices: object) -> bool:
    return any(isinstance(term, DataSize) for term in walk(*indices))


def interval(index: Index) -> tuple[int, int]:
    return (index, index) if isinstance(index, int) else index.interval


def _least(index: Index) -> Index:
    """A lower bound without loop variables."""
    bounds = []
    for monomial, coefficient in terms_of(index).items():
        if not any(atom.free for atom in monomial):
            bounds.append(product((coefficient, *monomial)))
        elif coefficient < 0 and all(atom.interval[0] >= 0 for atom in monomial):
            bounds.append(product((coefficient, *(atom.largest for atom in monomial))))
        else:
            bounds.append(interval(product((coefficient, *monomial)))[0])
    return total(bounds)


def at_most(a: Index, b: Index) -> bool:
    """Whether a <= b always holds. False means that it could not be shown."""
    difference = b - a
    return interval(difference)[0] >= 0 or (not isinstance(difference, int) and interval(_least(difference))[0] >= 0)


def within(index: Index, size: Index) -> bool:
    return at_most(0, index) and at_most(index, size - 1)


def maximum(a: Index, b: Index) -> Index:
    return b if at_most(a, b) else a if at_most(b, a) else Maximum(a, b)


def minimum(a: Index, b: Index) -> Index:
    return -maximum(-a, -b)


def ceil_divide(a: Index, b: Index) -> Index:
    return (a + b - 1) // b


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def _split(a: Index, divisor: Index) -> tuple[Index, Index]:
    """A quotient and a rest with a == quotient * divisor + rest, taking the terms that plainly divide."""
    lead, scale = max(terms_of(divisor).items(), key=lambda each: len(each[0]))
    quotient: Terms = {}
    for monomial, coefficient in terms_of(a).items():
        factors = _without(monomial, lead)
        if factors is not None and (coefficient % scale == 0 or not monomial):
            quotient[factors] = coefficient // scale
    whole = _from_terms(quotient)
    rest = a - whole * divisor
    return (whole, rest) if len(terms_of(rest)) <= len(terms_of(a)) else (0, a)


def _common_factors(a: Index, divisor: Index) -> list[Index]:
    """The factors that a one-term divisor shares with a term of `a`, largest first."""
    if len(terms_of(divisor)) != 1:
        return []
    ((lead, scale),) = terms_of(divisor).items()
    factors = dict.fromkeys(
        product((math.gcd(coefficient, scale), *(atom for atom in dict.fromkeys(lead) if atom in monomial)))
        for monomial, coefficient in terms_of(a).items()
        if monomial
    )
    return sorted((each for each in factors if each not in (1, divisor)), key=lambda each: -interval(each)[1])


def divide(a: Index, divisor: Index) -> tuple[Index, Index]:
    """The quotient, rounded down, and the remainder by a positive divisor."""
    if divisor == 0:  # Only an empty tensor has such a size, and nothing indexes one.
        return 0, 0
    if isinstance(a, int) and isinstance(divisor, int):
        return divmod(a, divisor)
    whole, rest = _split(a, divisor)
    for step in (0, -1):
        if within(rest - step * divisor, divisor):
            return whole + step, rest - step * divisor
    for factor in _common_factors(rest, divisor):
        coarse, fine = _split(rest, factor)
        if within(fine, factor):
            quotient, remainder = divide(coarse, _split(divisor, factor)[0])
            return whole + quotient, remainder * factor + fine
    if isinstance(rest, Remainder):
        times, left = _split(rest.divisor, divisor)
        if left == 0:
            quotient, remainder = divide(rest.dividend, divisor)
            return whole + quotient % times, remainder
    nested = rest.dividend // (rest.divisor * divisor) if isinstance(rest, Quotient) else Quotient(rest, divisor)
    return whole + nested, Remainder(rest, divisor)


def recombined(index: Index) -> Index:
    """Join quotients and remainders that add up to what they were split from: 8 * (i // 8) + i % 8 is i."""

    def weight(candidate: Index) -> int:
        return sum(isinstance(atom, Quotient | Remainder) for monomial in terms_of(candidate) for atom in monomial)

    for monomial, coefficient in terms_of(index).items():
        for atom in monomial:
            if isinstance(atom, Remainder):
                scale = product((coefficient, *(_without(monomial, (atom,)) or ())))
                joined = index + scale * (atom.dividend - atom.dividend // atom.divisor * atom.divisor - atom)
                if weight(joined) < weight(index):
                    return recombined(joined)
    return index


def flatten(index: Sequence[Index], shape: Sequence[Index]) -> Index:
    """The row-major position of an element."""
    flat: Index = 0
    for position, size in zip(index, shape, strict=True):
        flat = flat * size + position
    return recombined(flat)


def unflatten(flat: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
    index = []
    for size in reversed(shape[1:]):
        flat, position = divide(flat, size)
        index.append(position)
    return (0 if shape[0] == 1 else flat, *reversed(index)) if shape else ()


def stride(index: Index, variable: Var) -> Index | None:
    """How far `index` moves for each step of `variable`, if that is the same everywhere."""
    if variable not in free(index):
        return 0
    step, rest = _split(index, variable)
    return None if variable in free(rest) or free(step) else step


def example(index: Index) -> int:
    """A size's value for the example inputs."""
    if isinstance(index, int):
        return index
    value: Index = rewrite(index, lambda term: term.example if isinstance(term, Size) else term)
    assert isinstance(value, int)
    return value


def evaluate(index: Index, sizes: Mapping[int, int]) -> int:
    """A size's value for these dynamic sizes, by slot."""
    value: Index = rewrite(index, lambda term: sizes[term.slot] if isinstance(term, Size) else term)
    assert isinstance(value, int)
    return value


def lane_step(index: Index, variable: Var, lanes: int) -> int | None:
    """0 if `index` is the same across each aligned run of `lanes` values, 1 if it counts along, else None."""
    if variable not in free(index):
        return 0
    lane = loop(lanes)
    spread = recombined(substitute(index, {variable: loop(ceil_divide(variable.extent, lanes)) * lanes + lane}))
    step = stride(spread, lane)
    return step if isinstance(step, int) and step in (0, 1) else None
