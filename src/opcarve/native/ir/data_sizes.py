"""Sizes that depend on the data, and the checks that stand in for what cannot be proved of them."""

import torch

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import add, compute, current_program, origin
from opcarve.native.ir.index import UNBOUNDED, DataSize, Index, depends_on_data, example, interval
from opcarve.native.ir.program import Map, Store
from opcarve.native.ir.values import Checked, Value, branch, count, is_constant, ordered

_USUAL = 64
"""What the scheduler takes a size to be, of which nothing is known."""
_LARGEST_GUESS = 4096


def require(holds: Value, problem: str) -> None:
    """Fail the run here unless this holds."""
    if not is_constant(holds, True):
        compute((), lambda: Checked(holds, holds, problem, origin()), pinned=True)


def require_equal(a: Index, b: Index) -> None:
    """Tracing proves that of sizes which the caller sets, and only assumes it of those from data."""
    if depends_on_data(a, b):
        require(
            ordered(a, b) & ordered(b, a), "a size that depends on the data does not match the size that it must have"
        )


def require_elements(size: Index) -> None:
    if depends_on_data(size):
        require(ordered(1, size), "the selection is empty, and the operator needs at least one element")


def new_size(low: int, high: int, usual: int = _USUAL) -> DataSize:
    """A size that `set_size` must set before anything reads it."""
    program, cell = current_program(), Buffer((), torch.int64, "size")
    program.size_slots[cell] = slot = program.axis_count + len(program.size_slots)
    return DataSize(slot, low, high, min(max(usual, low), high), cell)


def set_size(size: DataSize, value: Value, *, check: bool = True) -> None:
    if check:
        holds = (value >= size.low) & (value <= size.high)
        problem = f"a size or a position that is read from the data is not within {size.low}..{size.high}"
        value = Checked(holds, value, problem, origin())
    add(Map(Store((), size.cell, (), value), kind="size"))


def counted(value: Value, most: Index | None = None) -> DataSize:
    """An int64 as a size. The caller vouches that it is from 0 to `most`; without that it is checked."""
    if most is None:
        size = new_size(0, UNBOUNDED)
    else:
        size = new_size(0, min(interval(most)[1], UNBOUNDED), usual=min(max(example(most) // 2, 2), _LARGEST_GUESS))
    set_size(size, value, check=most is None)
    return size


def as_size(length: Index) -> Index:
    """A formula in sizes from data as one size of its own, which keeps later formulas short."""
    return counted(count(length), most=interval(length)[1]) if depends_on_data(length) else length


def last_or_zero(running: Buffer) -> Value:
    """The end of a running total."""
    length = running.shape[0]
    return branch(ordered(1, length), running[length - 1], count(0))
