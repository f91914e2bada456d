"""Sizes and indices: integer polynomials over loop variables, dynamic sizes, and their quotients and remainders.

A constant is a plain int. Division simplifies by the ranges of the variables, which is what turns a chain of views
back into one strided access. sympy does not do that, so it is used only to read torch's sizes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from opcarve.native.ir.terms import Change, Term, rewrite, walk

Monomial: TypeAlias = "tuple[Atom, ...]"
"""A product of atoms, in the order of their serial numbers. The empty one is 1."""
Terms: TypeAlias = "dict[Monomial, int]"
"""A polynomial, as the coefficient of each monomial."""

UNBOUNDED = 2**31 - 1
"""The upper end of a size that has none of its own."""


class Symbolic(Term):
    """An index that is not a constant. Python's integer operators work on it, and simplify their results."""

    @property
    def interval(self) -> tuple[int, int]:
        """A lower and an upper bound on its value, both inclusive."""
        raise NotImplementedError

    def __add__(self, other: Index) -> Index:
        return total((self, other))

    def __mul__(self, other: Index) -> Index:
        terms: Terms = {}
        for left, left_coefficient in terms_of(self).items():
            for right, right_coefficient in terms_of(other).items():
                monomial = tuple(sorted(left + right, key=lambda atom: atom.serial))
                terms[monomial] = terms.get(monomial, 0) + left_coefficient * right_coefficient
        return _from_terms(terms)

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
    """An index that a polynomial treats as one of its variables."""

    @property
    def largest(self) -> Index:
        """An upper bound in terms of dynamic sizes alone."""
        return self.interval[1] if self.free else self


@dataclass(frozen=True, eq=False)
class Var(Atom):
    """A loop variable, which counts from 0 to `extent - 1`."""

    extent: Index
    identity: object
    """Keeps two loops of the same extent from being interned as one."""

    def free_variables(self) -> frozenset[Any]:
        return frozenset([self])

    @property
    def interval(self) -> tuple[int, int]:
        return interval_below(self.extent)

    @property
    def largest(self) -> Index:
        return self.extent - 1


@dataclass(frozen=True, eq=False)
class Size(Atom):
    """A dynamic size, which the caller sets before a run."""

    slot: int
    """Its position in the array of sizes that a run reads."""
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
    """A division by a positive divisor, rounded down."""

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
        if not self.free or free(self.divisor):
            return super().largest
        largest_dividend = -_lower_bound(-self.dividend)
        return largest_dividend // self.divisor


@dataclass(frozen=True, eq=False)
class Remainder(Atom):
    """What a `Quotient` of the same operands leaves over. It is never negative."""

    dividend: Index
    divisor: Index

    def rebuilt(self, change: Change) -> Any:
        return change(self.dividend) % change(self.divisor)

    @property
    def interval(self) -> tuple[int, int]:
        return interval_below(self.divisor)

    @property
    def largest(self) -> Index:
        return self.divisor - 1 if self.free and not free(self.divisor) else super().largest


@dataclass(frozen=True, eq=False)
class Maximum(Atom):
    """The larger of two indices. A minimum is written as a negated maximum."""

    left: Index
    right: Index

    def rebuilt(self, change: Change) -> Any:
        return maximum(change(self.left), change(self.right))

    @cached_property
    def interval(self) -> tuple[int, int]:
        left_low, left_high = interval(self.left)
        right_low, right_high = interval(self.right)
        return max(left_low, right_low), max(left_high, right_high)


@dataclass(frozen=True, eq=False)
class Sum(Symbolic):
    """A polynomial that is neither a constant nor a single atom."""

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
            low += min(ends)
            high += max(ends)
        return low, high


def loop(extent: Index) -> Var:
    """Return a new loop variable."""
    return Var(extent, object())


def loops(shape: Iterable[Index]) -> tuple[Var, ...]:
    """Return a new loop variable for each axis."""
    return tuple(map(loop, shape))


def positions(variables: Iterable[Var]) -> tuple[Index, ...]:
    """Return the variables as indices, with 0 for one that takes no other value."""
    return tuple(0 if variable.extent == 1 else variable for variable in variables)


def terms_of(index: Index) -> Terms:
    """Return any index as a polynomial."""
    if isinstance(index, Sum):
        return dict(index.terms)
    if isinstance(index, Atom):
        return {(index,): 1}
    if not isinstance(index, int):
        raise TypeError(f"{index!r} is not an index")
    return {(): index} if index else {}


def _from_terms(terms: Terms) -> Index:
    """Return a polynomial in its one canonical form, so that equal polynomials are the same object."""
    nonzero = [(monomial, coefficient) for monomial, coefficient in terms.items() if coefficient]
    match nonzero:
        case []:
            return 0
        case [((), constant)]:
            return constant
        case [((atom,), 1)]:
            return atom
    nonzero.sort(key=lambda term: [atom.serial for atom in term[0]])
    return Sum(tuple(nonzero))


def total(indices: Iterable[Index]) -> Index:
    """Return the sum of some indices."""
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
    """Return the loop variables that an index depends on."""
    return frozenset() if isinstance(index, int) else index.free


def depends_on_data(*indices: object) -> bool:
    """Return whether any of the indices holds a `DataSize`."""
    return any(isinstance(term, DataSize) for term in walk(*indices))


def interval(index: Index) -> tuple[int, int]:
    """Return a lower and an upper bound on an index, both inclusive."""
    return (index, index) if isinstance(index, int) else index.interval


def interval_below(size: Index) -> tuple[int, int]:
    """Return the interval of an index that runs from 0 to `size - 1`."""
    return 0, max(interval(size)[1] - 1, 0)


def _lower_bound(index: Index) -> Index:
    """Return a lower bound that has no loop variables, but may have dynamic sizes."""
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
    """Return whether `a <= b` always holds. False means only that it could not be shown."""
    difference = b - a
    if interval(difference)[0] >= 0:
        return True
    return not isinstance(difference, int) and interval(_lower_bound(difference))[0] >= 0


def within(index: Index, size: Index) -> bool:
    """Return whether `0 <= index < size` can be shown."""
    return at_most(0, index) and at_most(index, size - 1)


def maximum(a: Index, b: Index) -> Index:
    if at_most(a, b):
        return b
    return a if at_most(b, a) else Maximum(a, b)


def minimum(a: Index, b: Index) -> Index:
    return -maximum(-a, -b)


def ceil_divide(a: Index, b: Index) -> Index:
    return (a + b - 1) // b


def divide_monomial(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """Return a monomial without some of its factors, or None if it lacks one of them."""
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def split_multiples(index: Index, divisor: Index) -> tuple[Index, Index]:
    """Return a quotient and a rest with `index == quotient * divisor + rest`, taking the terms that plainly divide."""
    leading, scale = max(terms_of(divisor).items(), key=lambda term: len(term[0]))
    quotient_terms: Terms = {}
    for monomial, coefficient in terms_of(index).items():
        factors = divide_monomial(monomial, leading)
        if factors is not None and (coefficient % scale == 0 or not monomial):
            quotient_terms[factors] = coefficient // scale
    quotient = _from_terms(quotient_terms)
    rest = index - quotient * divisor
    return (quotient, rest) if len(terms_of(rest)) <= len(terms_of(index)) else (0, index)


def _common_factors(index: Index, divisor: Index) -> list[Index]:
    """Return the proper factors that a divisor of one term shares with a term of `index`, the largest first."""
    if len(terms_of(divisor)) != 1:
        return []
    ((atoms, scale),) = terms_of(divisor).items()
    factors = dict.fromkeys(
        product((math.gcd(coefficient, scale), *(atom for atom in dict.fromkeys(atoms) if atom in monomial)))
        for monomial, coefficient in terms_of(index).items()
        if monomial
    )
    proper = [factor for factor in factors if factor not in (1, divisor)]
    return sorted(proper, key=lambda factor: -interval(factor)[1])


def divide(index: Index, divisor: Index) -> tuple[Index, Index]:
    """Return the quotient, rounded down, and the remainder by a positive divisor, simplified by the ranges."""
    if divisor == 0:  # Only an empty tensor has such a size, and nothing indexes one.
        return 0, 0
    if isinstance(index, int) and isinstance(divisor, int):
        return divmod(index, divisor)
    whole, rest = split_multiples(index, divisor)
    # (8 * i + j) // 8 is i if j < 8, and (8 * i - j - 1) // 8 is i - 1.
    for borrow in (0, -1):
        if within(rest - borrow * divisor, divisor):
            return whole + borrow, rest - borrow * divisor
    # (4 * i + j) // 8 is i // 2 if j < 4.
    for factor in _common_factors(rest, divisor):
        coarse, fine = split_multiples(rest, factor)
        if within(fine, factor):
            quotient, remainder = divide(coarse, split_multiples(divisor, factor)[0])
            return whole + quotient, remainder * factor + fine
    # (i % 24) // 8 is (i // 8) % 3, and (i % 24) % 8 is i % 8.
    if isinstance(rest, Remainder):
        times, left_over = split_multiples(rest.divisor, divisor)
        if left_over == 0:
            quotient, remainder = divide(rest.dividend, divisor)
            return whole + quotient % times, remainder
    # (i // 3) // 8 is i // 24.
    quotient = rest.dividend // (rest.divisor * divisor) if isinstance(rest, Quotient) else Quotient(rest, divisor)
    return whole + quotient, Remainder(rest, divisor)


def _with_sizes(index: Index, value_of: Callable[[Size], int]) -> int:
    value: Index = rewrite(index, lambda term: value_of(term) if isinstance(term, Size) else term)
    assert isinstance(value, int)
    return value


def example(index: Index) -> int:
    """Return a size's value for the example inputs."""
    return index if isinstance(index, int) else _with_sizes(index, lambda size: size.example)


def evaluate(index: Index, sizes: Mapping[int, int]) -> int:
    """Return a size's value, given the dynamic sizes by slot."""
    return _with_sizes(index, lambda size: sizes[size.slot])
