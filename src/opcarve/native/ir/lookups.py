"""Indices that are read from data, and so must be checked while the model runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opcarve.native.ir.index import Atom, Index, at_most, depends_on_data, interval_below, terms_of, within
from opcarve.native.ir.origins import Origin
from opcarve.native.ir.terms import Change
from opcarve.native.ir.values import Value, as_index


@dataclass(frozen=True, eq=False)
class Lookup(Atom):
    """An index that comes from data. One that is out of range fails the run, and 0 stands in until the run stops."""

    value: Value
    size: Index
    wraps: bool
    """Whether negative values count from the end."""
    origin: Origin | None
    """The call to blame for a value that is out of range. It is None if the value is known to be in range."""

    @property
    def interval(self) -> tuple[int, int]:
        return interval_below(self.size)

    @property
    def largest(self) -> Index:
        return self.size - 1

    def rebuilt(self, change: Change) -> Any:
        return lookup(change(self.value), change(self.size), self.wraps, self.origin)


def lookup(value: Value, size: Index, wraps: bool, origin: Origin | None) -> Index:
    """Return a value as an index into an axis of `size`. It is checked, unless it can be shown to be in range."""
    value = value.to(torch.int64)
    index = as_index(value)
    return index if index is not None and within(index, size) else Lookup(value, size, wraps, origin)


def trusted(value: Value, size: Index) -> Index:
    """Return a value as an index without a check, since an earlier step or the build has made one."""
    return lookup(value, size, False, None)


def lookups_in_empty(index: Sequence[Index]) -> list[Lookup]:
    """Return the lookups in an index whose axis the data may leave empty."""
    atoms = dict.fromkeys(atom for position in index for monomial in terms_of(position) for atom in monomial)
    return [
        atom for atom in atoms if isinstance(atom, Lookup) and depends_on_data(atom.size) and not at_most(1, atom.size)
    ]
