"""What templates share: operands laid out for a driver, and results handed back tile by tile."""

from collections.abc import Callable, Sequence

import torch

from opcarve.native.ir.index import Index, ceil_divide, loops, positions
from opcarve.native.ir.program import Buffer, Pointer, Store, Template, add, compute, shared
from opcarve.native.ir.values import Load, Value

PANEL = 16
"""Floats in a cache line. Weights are packed in panels this wide for every CPU, and any vector divides it."""

TILE = Buffer((), torch.float32, "tile")
"""The tile that a driver hands to generated code, indexed by row and column."""


def padded(size: Index) -> Index:
    return ceil_divide(size, PANEL) * PANEL


def operand(x: Buffer, dense_axes: int = 1) -> Buffer:
    """`x` as float32 in memory, its last axes contiguous. If it already lies so, the layout pass drops the copy."""
    return shared(
        ("operand", x, dense_axes),
        lambda: compute(x.shape, lambda *index: x[index].to(torch.float32), pinned=True, dense_axes=dense_axes),
    )


def pointer(extents: Sequence[Index], buffer: Buffer, index: Callable[..., Sequence[Index]]) -> Pointer:
    variables = loops(extents)
    return Pointer(variables, Load(buffer, tuple(index(*positions(variables)))))


def adjustment(grid: Sequence[Index], change: Callable[[Value, Index, Index, Index], Value]) -> Store:
    """A change to a tile in place: `change(value, batch, row, column)`."""
    variables = loops(grid)
    return Store(variables, TILE, variables[1:], change(Load(TILE, variables[1:]), *positions(variables)))


def launch(
    driver: str,
    grid: Sequence[Index],
    shape: Sequence[Index],
    place: Callable[[Index, Index, Index], Sequence[Index]],
    scratch: Index,
    kind: str = "",
    /,
    **job: Index | float | Pointer | Store,
) -> Buffer:
    """Run a driver over (batches, rows, columns); `place(batch, row, column)` is that element's index in the result."""
    out = Buffer(tuple(shape), torch.float32)
    variables = loops(grid)
    store = Store(variables, out, tuple(place(*positions(variables))), Load(TILE, variables[1:]))
    sizes = dict(zip(("batches", "rows", "columns"), grid, strict=True))
    add(Template(store, driver=driver, kind=kind, job={**sizes, **job}, scratch=scratch))
    return out
