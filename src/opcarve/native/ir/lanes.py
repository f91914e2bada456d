"""How values behave along a loop: what can be vectorised, and which loops can be joined."""

from collections.abc import Sequence
from typing import TypeVar

import torch

from opcarve.native.ir import dtypes
from opcarve.native.ir.buffers import Load
from opcarve.native.ir.index import Index, Var, example, interval, lane_step, loop, product, recombined
from opcarve.native.ir.terms import Term, rewrite, substitute, walk
from opcarve.native.ir.values import Apply, Count, NonNegative, Value

T = TypeVar("T")

PANEL = 16
"""Floats in a cache line. Any CPU's vector divides it, so schedules and packed weights serve every CPU."""
VECTOR_FUNCTIONS = {"exp", "erf", "tanh", "sqrt", "abs"}
"""The functions that have a form on vectors. The others go lane by lane."""


def step(index: Index, variable: Var) -> int | None:
    """0 if all lanes have the same index and 1 if they count along it. What holds for a panel holds for any vector."""
    return lane_step(index, variable, PANEL)


def is_uniform(value: Value, variable: Var, known: dict[tuple[Value, Var], bool]) -> bool:
    """Whether all lanes of a vector hold the same value."""
    if variable not in value.free:
        return True
    if (value, variable) not in known:
        if isinstance(value, Load):
            same = step(value.index[-1], variable) == 0
        elif isinstance(value, NonNegative | Count):
            same = step(value.index // PANEL if isinstance(value, NonNegative) else value.index, variable) == 0
        else:
            same = all(is_uniform(part, variable, known) for part in value.parts if isinstance(part, Value))
        known[value, variable] = same
    return known[value, variable]


def worth_vectorising(value: Value, variable: Var) -> bool:
    if isinstance(value, Apply) and value.name == "level":
        (value,) = value.operands
    if dtypes.computed_in(value.dtype) != torch.float32 or interval(variable.extent)[1] < 4:
        return False
    terms = [term for term in walk(value) if variable in term.free]

    def gain(term: Term) -> int:
        if isinstance(term, Load):
            return {1: 1, None: -1}.get(step(term.index[-1], variable), 0)
        return isinstance(term, Apply) and term.name in VECTOR_FUNCTIONS

    # A term inside a reduction counts once for each turn of its loops.
    return sum(gain(term) * example(product(each.extent for each in term.free - value.free)) for term in terms) >= 0


def with_offsets(root: T) -> T:
    """Replace each load's index by its offset in the buffer that stores it."""

    def rule(term: object) -> object:
        if not isinstance(term, Load) or term.buffer.role == "tile":
            return term
        storage, offset = term.buffer.locate(term.index)
        return Load(storage, (recombined(offset),))

    return rewrite(root, rule)


def joined(variables: Sequence[Var], root: T) -> tuple[list[Var], T]:
    """Join neighbouring loops wherever `root` uses them only as one longer loop."""
    kept = [variable for variable in variables if variable.extent != 1]
    for place in reversed(range(1, len(kept))):
        outer, inner = kept[place - 1 : place + 1]
        both = loop(outer.extent * inner.extent)
        candidate = substitute(root, {outer: 0, inner: both})
        if substitute(candidate, {both: outer * inner.extent + inner}) == root:
            kept[place - 1 : place + 1], root = [both], candidate
    return kept, root
