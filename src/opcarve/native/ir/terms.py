"""Immutable expression trees in which equal means identical, so sharing and comparison cost nothing."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar, cast
from weakref import WeakValueDictionary

T = TypeVar("T")
Change = Callable[[Any], Any]

_serials = itertools.count()


class _Interning(type):
    known: ClassVar[WeakValueDictionary[object, Any]] = WeakValueDictionary()

    def __call__(cls, *fields: Any) -> Any:
        # repr tells 0.0 from -0.0, and makes NaN equal to itself.
        key = cls, *(repr(field) if isinstance(field, float) else field for field in fields)
        term = cls.known.get(key)
        if term is None:
            term = super().__call__(*fields)
            vars(term).update(serial=next(_serials), parts=tuple(_terms_in(fields)))
            vars(term)["free"] = term.free_variables()
            cls.known[key] = term
        return term


def _terms_in(fields: tuple[Any, ...]) -> Iterator[Term]:
    for field in fields:
        if isinstance(field, Term):
            yield field
        elif isinstance(field, tuple):
            yield from _terms_in(field)


class Term(metaclass=_Interning):
    """Subclasses are frozen dataclasses with `eq=False`, made with positional arguments."""

    serial: int
    parts: tuple[Term, ...]
    free: frozenset[Any]
    """The loop variables that the value depends on."""

    def free_variables(self) -> frozenset[Any]:
        return frozenset().union(*(part.free for part in self.parts))

    def rebuilt(self, change: Change) -> Any:
        """This term with `change` applied to each field. Terms that can simplify override it."""
        return type(self)(*(change(getattr(self, field.name)) for field in dataclasses.fields(cast(Any, self))))


def walk(*roots: object) -> Iterator[Term]:
    """Each distinct term under the roots, once."""
    seen: set[Term] = set()
    pending = list(_terms_in(roots))[::-1]
    while pending:
        term = pending.pop()
        if term not in seen:
            seen.add(term)
            yield term
            pending.extend(reversed(term.parts))


def rewrite(root: T, rule: Change) -> T:
    """Rebuild from the leaves up, passing every term through `rule`."""
    return _rebuild(root, {}, lambda term: True, rule)


def substitute(root: T, values: Mapping[Any, Any]) -> T:
    """Replace loop variables, all at once."""
    variables = values.keys()
    return _rebuild(root, dict(values), lambda term: not variables.isdisjoint(term.free), lambda term: term)


def _rebuild(root: T, done: dict[Any, Any], enters: Callable[[Term], bool], rule: Change) -> T:
    def change(item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple([change(each) for each in item])
        if not isinstance(item, Term) or not enters(item):
            return item
        if item not in done:
            same = all([change(part) is part for part in item.parts])  # noqa: C419 - every part must be visited.
            done[item] = rule(item if same else item.rebuilt(change))
        return done[item]

    return cast(T, change(root))
