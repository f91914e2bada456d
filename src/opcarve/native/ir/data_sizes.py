"""Sizes that depend on the data, and the checks at run time that stand in for what cannot be proved of them."""

import torch

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import add, add_check, current_program, origin
from opcarve.native.ir.index import UNBOUNDED, DataSize, Index, depends_on_data, example, interval
from opcarve.native.ir.lookups import lookup
from opcarve.native.ir.program import Map, Store
from opcarve.native.ir.values import Checked, Value, branch, count, is_constant, ordered, same

_DEFAULT_GUESS = 64
"""What the scheduler takes a size to be, if nothing is known of it."""
_LARGEST_GUESS = 4096


def require(holds: Value, problem: str) -> None:
    """Fail the run here with `problem` unless a condition holds. One that always holds costs nothing."""
    if not is_constant(holds, True):
        add_check(holds, problem)


def require_equal(a: Index, b: Index) -> None:
    """Fail the run unless two sizes are equal.

    Tracing proves that for sizes which the caller sets, so only those that come from the data are checked.
    """
    if depends_on_data(a, b):
        require(same(a, b), "a size that depends on the data does not match the size that it must have")


def require_elements(size: Index) -> None:
    """Fail the run if the data leaves a size at 0."""
    if depends_on_data(size):
        require(ordered(1, size), "the selection is empty, and the operator needs at least one element")


def checked(position: Value, size: Index, *, wraps: bool = False) -> Index:
    """Return a value as an index into an axis of `size`. One that is out of range fails the run."""
    return lookup(position, size, wraps, origin())


def new_size(low: int, high: int, guess: int = _DEFAULT_GUESS) -> DataSize:
    """Return a new size, which `set_size` must set before anything reads it."""
    program = current_program()
    cell = Buffer((), torch.int64, "size")
    slot = program.axis_count + len(program.size_slots)
    program.size_slots[cell] = slot
    return DataSize(slot, low, high, min(max(guess, low), high), cell)


def set_size(size: DataSize, value: Value, *, check: bool = True) -> None:
    """Add the step that sets a size. With `check`, a value outside the size's range fails the run."""
    if check:
        holds = (value >= size.low) & (value <= size.high)
        problem = f"a size or a position that is read from the data is not within {size.low}..{size.high}"
        value = Checked(holds, value, problem, origin())
    add(Map(Store((), size.cell, (), value), kind="size"))


def counted(value: Value, most: Index | None = None) -> DataSize:
    """Turn an int64 into a size. The caller vouches that it is from 0 to `most`; without that, it is checked."""
    if most is None:
        size = new_size(0, UNBOUNDED)
    else:
        guess = min(max(example(most) // 2, 2), _LARGEST_GUESS)
        size = new_size(0, min(interval(most)[1], UNBOUNDED), guess)
    set_size(size, value, check=most is None)
    return size


def as_size(length: Index) -> Index:
    """Turn a formula in sizes from the data into one size of its own, which keeps later formulas short."""
    return counted(count(length), most=interval(length)[1]) if depends_on_data(length) else length


def last_or_zero(running: Buffer) -> Value:
    """Return the last element of a running total, or 0 if it is empty."""
    length = running.shape[0]
    return branch(ordered(1, length), running[length - 1], count(0))
