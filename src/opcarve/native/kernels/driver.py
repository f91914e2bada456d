"""What a driver is, and what tuned ones share: operands laid out for C, and results handed back tile by tile."""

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


@dataclass(frozen=True)
class Driver(Generic[S]):
    step: type[S]
    expand: Callable[[S], Buffer]
    """Adds the kernels that compute the step, and returns their result."""
    suits: Callable[[S], bool] = lambda _: True


def fit_float32(*operands: Buffer) -> bool:
    return all(dtypes.computed_in(x.dtype) == torch.float32 and x.count != 0 for x in operands)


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


def matrix_pointer(count: Index, buffer: Buffer, which: Callable[[Index], Index] = lambda item: item) -> Pointer:
    """To the start of `buffer[which(item)]`, for each of `count` items."""
    return pointer((count,), buffer, lambda item: (which(item), *(0,) * (buffer.rank - 1)))


def adjustment(grid: Sequence[Index], change: Callable[[Value, Index, Index, Index], Value]) -> Store:
    """A change to a tile in place: `change(value, batch, row, column)`."""
    variables, tile = loops(grid), Buffer((), torch.float32, "tile")
    return Store(variables, tile, variables[1:], change(Load(tile, variables[1:]), *positions(variables)))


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
    needs. `headers` replaces `DRIVER.h` as what the kernel includes.
    """
    variables, tile = loops(grid), Buffer((), dtype, "tile")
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
