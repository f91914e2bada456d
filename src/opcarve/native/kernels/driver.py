"""The `Driver` record, and the helpers with which a tuned driver lays out its operands and calls its C.

tile.h is the C side of the same contract.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from opcarve.native.ir import dtypes
from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.building import compute, result_of, shared
from opcarve.native.ir.index import Index, ceil_divide, loops, positions
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.program import DriverCall, JobField, Pointer, Store
from opcarve.native.ir.steps import TypedStep
from opcarve.native.ir.values import Value

S = TypeVar("S", bound=TypedStep)

FLOATS_PER_64_BITS = 2
"""Scratch is counted in floats, and a pointer, a double or an int64 takes the room of this many."""


@dataclass(frozen=True)
class Driver(Generic[S]):
    """A driver is one way to compute a type of step."""

    step: type[S]
    expand: Callable[[S], Buffer]
    """Adds the kernels that compute the step, and returns their result."""
    suits: Callable[[S], bool] = lambda _: True
    """Says whether this driver can compute the step."""


def fit_float32(*operands: Buffer) -> bool:
    """Return whether all the operands are computed in float32, and none is empty."""
    return all(dtypes.computed_in(x.dtype) == torch.float32 and x.count != 0 for x in operands)


def padded(size: Index) -> Index:
    """Round a size up to whole panels."""
    return ceil_divide(size, PANEL) * PANEL


def operand(x: Buffer, dense_axes: int = 1) -> Buffer:
    """Return `x` as float32 in memory, with its last `dense_axes` axes contiguous.

    This is a copy, which the layouts pass drops if `x` already lies so.
    """
    return shared(
        ("operand", x, dense_axes),
        lambda: compute(x.shape, lambda *index: x[index].to(torch.float32), pinned=True, dense_axes=dense_axes),
    )


def pointer(extents: Sequence[Index], buffer: Buffer, index: Callable[..., Sequence[Index]]) -> Pointer:
    """Return a job field that C calls with a position within `extents`, for the address of `buffer[index(...)]`."""
    variables = loops(extents)
    return Pointer(variables, Load(buffer, tuple(index(*positions(variables)))))


def matrix_pointer(count: Index, buffer: Buffer, which: Callable[[Index], Index] = lambda item: item) -> Pointer:
    """Return a job field that gives the start of `buffer[which(item)]`, for each of `count` items."""
    return pointer((count,), buffer, lambda item: (which(item), *(0,) * (buffer.rank - 1)))


def adjustment(grid: Sequence[Index], change: Callable[[Value, Index, Index, Index], Value]) -> Store:
    """Return a job field that C calls on a tile, to replace each value by `change(value, batch, row, column)`."""
    variables = loops(grid)
    tile = Buffer((), torch.float32, "tile")
    row_and_column = variables[1:]
    return Store(variables, tile, row_and_column, change(Load(tile, row_and_column), *positions(variables)))


def launch(
    driver: str,
    *,
    grid: Sequence[Index],
    shape: Sequence[Index],
    place: Callable[[Index, Index, Index], Sequence[Index]],
    job: Mapping[str, JobField],
    scratch: Index,
    flops: Index,
    kind: str = "",
    headers: Sequence[str] = (),
    dtype: torch.dtype = torch.float32,
) -> Buffer:
    """Call `oc_DRIVER` over a grid of (batches, rows, columns), and return its result, which has `shape`.

    `place(batch, row, column)` is that element's index in the result. `scratch` counts the floats that one thread
    needs. `kind` names the kernel in reports, and `headers` are what it includes; both default to the driver's name.
    """
    variables = loops(grid)
    tile = Buffer((), dtype, "tile")
    index = tuple(place(*positions(variables)))
    sizes = dict(zip(("batches", "rows", "columns"), grid, strict=True))
    return result_of(
        DriverCall(
            Store(variables, Buffer(tuple(shape), dtype), index, Load(tile, variables[1:])),
            kind=kind or driver,
            driver=driver,
            headers=tuple(headers) or (f"{driver}.h",),
            job={**sizes, **job},
            scratch=scratch,
            flops=flops,
        )
    )
