"""Convert between an element's index and its row-major offset, and find the strides in an offset."""

from collections.abc import Sequence

from opcarve.native.ir.index import (
    Index,
    Quotient,
    Remainder,
    Var,
    divide,
    divide_monomial,
    free,
    product,
    split_multiples,
    terms_of,
)


def _count_divisions(index: Index) -> int:
    return sum(isinstance(atom, Quotient | Remainder) for monomial in terms_of(index) for atom in monomial)


def recombined(index: Index) -> Index:
    """Join the quotients and remainders that add up to what they were split from: `8 * (i // 8) + i % 8` is `i`."""
    for monomial, coefficient in terms_of(index).items():
        for atom in monomial:
            if isinstance(atom, Remainder):
                scale = product((coefficient, *(divide_monomial(monomial, (atom,)) or ())))
                expanded = atom.dividend - atom.dividend // atom.divisor * atom.divisor
                candidate = index + scale * (expanded - atom)
                if _count_divisions(candidate) < _count_divisions(index):
                    return recombined(candidate)
    return index


def flatten(index: Sequence[Index], shape: Sequence[Index]) -> Index:
    """Return the row-major offset of an element."""
    offset: Index = 0
    for position, size in zip(index, shape, strict=True):
        offset = offset * size + position
    return recombined(offset)


def unflatten(offset: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
    """Return the index of the element at a row-major offset."""
    if not shape:
        return ()
    inner = []
    for size in reversed(shape[1:]):
        offset, position = divide(offset, size)
        inner.append(position)
    return 0 if shape[0] == 1 else offset, *reversed(inner)


def stride(index: Index, variable: Var) -> Index | None:
    """Return how far `index` moves for each step of `variable`, if that is the same everywhere."""
    if variable not in free(index):
        return 0
    step, rest = split_multiples(index, variable)
    return None if variable in free(rest) or free(step) else step
