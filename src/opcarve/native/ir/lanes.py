"""Tell how values behave along a loop: what can be vectorised, and which loops can be joined."""

from collections.abc import Sequence
from typing import TypeVar

import torch

from opcarve.native.ir import dtypes
from opcarve.native.ir.buffers import Load
from opcarve.native.ir.index import Index, Var, ceil_divide, example, free, interval, loop, product
from opcarve.native.ir.offsets import recombined, stride
from opcarve.native.ir.terms import Term, rewrite, substitute, walk
from opcarve.native.ir.values import Apply, Count, NonNegative, Value

T = TypeVar("T")

PANEL = 16
"""The floats in a cache line. Any CPU's vector divides it, so schedules and packed weights serve every CPU."""
VECTOR_FUNCTIONS = {"exp", "erf", "tanh", "sqrt", "abs"}
"""The functions that have a form on vectors. The others go lane by lane."""
_SHORTEST_VECTOR_LOOP = 4
_GAIN_OF_LOAD = {1: 1, 0: 0, None: -1}
"""What vectors gain on a load, by its `step`: a contiguous one gains, a broadcast costs nothing, and a gather loses."""


def step(index: Index, variable: Var) -> int | None:
    """Return 0 if an index is the same in all lanes of a vector along `variable`, 1 if it counts up, and else None.

    It looks at aligned runs of `PANEL` iterations, and what holds for those holds for any CPU's vector.
    """
    if variable not in free(index):
        return 0
    lane = loop(PANEL)
    panel = loop(ceil_divide(variable.extent, PANEL))
    lane_stride = stride(recombined(substitute(index, {variable: panel * PANEL + lane})), lane)
    return lane_stride if isinstance(lane_stride, int) and lane_stride in (0, 1) else None


def is_uniform(value: Value, variable: Var, memo: dict[tuple[Value, Var], bool]) -> bool:
    """Return whether all lanes of a vector along `variable` hold the same value. Loads must have offsets."""
    if variable not in value.free:
        return True
    if (value, variable) not in memo:
        if isinstance(value, Load):
            uniform = step(value.index[-1], variable) == 0
        elif isinstance(value, Count):
            uniform = step(value.index, variable) == 0
        elif isinstance(value, NonNegative):
            # An index has the sign of its quotient by a panel, which is more often the same in all lanes.
            uniform = step(value.index // PANEL, variable) == 0
        else:
            uniform = all(is_uniform(part, variable, memo) for part in value.parts if isinstance(part, Value))
        memo[value, variable] = uniform
    return memo[value, variable]


def _gain(term: Term, variable: Var) -> int:
    if isinstance(term, Load):
        return _GAIN_OF_LOAD[step(term.index[-1], variable)]
    return int(isinstance(term, Apply) and term.name in VECTOR_FUNCTIONS)


def worth_vectorising(value: Value, variable: Var) -> bool:
    """Return whether a loop computes float32, and has enough contiguous loads or costly functions for its gathers."""
    if isinstance(value, Apply) and value.name == "to_code":
        (value,) = value.operands
    if dtypes.computed_in(value.dtype) != torch.float32 or interval(variable.extent)[1] < _SHORTEST_VECTOR_LOOP:
        return False
    total_gain = 0
    for term in walk(value):
        if variable in term.free:
            # A term inside a reduction counts once for each iteration of that.
            iterations = example(product(inner.extent for inner in term.free - value.free))
            total_gain += _gain(term, variable) * iterations
    return total_gain >= 0


def with_offsets(root: T) -> T:
    """Replace each load's index by its offset in the buffer that stores it."""

    def rule(term: object) -> object:
        if not isinstance(term, Load) or term.buffer.role == "tile":
            return term
        storage, offset = term.buffer.locate(term.index)
        return Load(storage, (recombined(offset),))

    return rewrite(root, rule)


def joined(variables: Sequence[Var], root: T) -> tuple[list[Var], T]:
    """Join neighbouring loops wherever `root` uses them only as one longer loop. Return the new loops and root."""
    kept = [variable for variable in variables if variable.extent != 1]
    for depth in reversed(range(1, len(kept))):
        outer, inner = kept[depth - 1], kept[depth]
        both = loop(outer.extent * inner.extent)
        candidate = substitute(root, {outer: 0, inner: both})
        if substitute(candidate, {both: outer * inner.extent + inner}) == root:
            kept[depth - 1 : depth + 1] = [both]
            root = candidate
    return kept, root
