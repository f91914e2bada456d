"""Immutable, interned expression trees. Equal terms are the same object, so sharing and comparing cost nothing."""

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
    """A metaclass whose classes return an existing instance with the same fields, if there is one."""

    instances: ClassVar[WeakValueDictionary[object, Any]] = WeakValueDictionary()

    def __call__(cls, *fields: Any) -> Any:
        # repr tells 0.0 from -0.0, and makes NaN equal to itself.
        key = cls, *(repr(field) if isinstance(field, float) else field for field in fields)
        term = cls.instances.get(key)
        if term is None:
            term = super().__call__(*fields)
            vars(term).update(serial=next(_serials), parts=tuple(_terms_in(fields)))
            vars(term)["free"] = term.free_variables()
            cls.instances[key] = term
        return term


def _terms_in(fields: tuple[Any, ...]) -> Iterator[Term]:
    for field in fields:
        if isinstance(field, Term):
            yield field
        elif isinstance(field, tuple):
            yield from _terms_in(field)


class Term(metaclass=_Interning):
    """A node of an expression. Subclasses are frozen dataclasses with `eq=False`, made with positional arguments."""

    serial: int
    """A number that grows with each new term, and so gives terms an order that does not depend on their addresses."""
    parts: tuple[Term, ...]
    """The terms among its fields."""
    free: frozenset[Any]
    """The loop variables that the value depends on."""

    def free_variables(self) -> frozenset[Any]:
        """Compute `free`. A term that is a loop variable, or that binds some, overrides this."""
        return frozenset().union(*(part.free for part in self.parts))

    def rebuilt(self, change: Change) -> Any:
        """Return this term with `change` applied to each field. A term that can then simplify overrides this."""
        return type(self)(*(change(getattr(self, field.name)) for field in dataclasses.fields(cast(Any, self))))


def walk(*roots: object) -> Iterator[Term]:
    """Yield each distinct term under the roots once, depth first. A root may be a term or a tuple of them."""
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


def _rebuild(root: T, replacements: dict[Any, Any], enters: Callable[[Term], bool], rule: Change) -> T:
    """Rebuild the terms that `enters` accepts, each only once: `replacements` gathers what they have become."""

    def change(item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple([change(member) for member in item])
        if not isinstance(item, Term) or not enters(item):
            return item
        if item not in replacements:
            changed_parts = [part for part in item.parts if change(part) is not part]
            replacements[item] = rule(item.rebuilt(change) if changed_parts else item)
        return replacements[item]

    return cast(T, change(root))
