"""Matrix products over a right-hand side packed in panels (csrc/matmul.h)."""

from collections.abc import Callable, Sequence

import torch

from opcarve.native.ir import views
from opcarve.native.ir.index import Index, ceil_divide, product, unflatten
from opcarve.native.ir.program import Buffer, Pointer, compute
from opcarve.native.kernels.tiles import PANEL, launch, operand, padded, pointer

SCRATCH = 192 * 64
"""OC_BLOCK_ROWS by OC_BLOCK_COLUMNS."""


def in_panels(matrices: torch.Tensor) -> torch.Tensor:
    spare = -matrices.shape[-1] % PANEL
    whole = torch.nn.functional.pad(matrices, (0, spare)) if spare else matrices
    return torch.unflatten(whole, -1, (-1, PANEL)).transpose(-2, -3).float()


def pack(b: Buffer) -> Buffer:
    """[..., depth, columns] as [..., panels, depth, PANEL], the last panel filled with zeros."""
    *batch, depth, columns = b.shape
    shape = *batch, ceil_divide(columns, PANEL), depth, PANEL
    if (weight := b.known) is not None:
        return Buffer(shape, torch.float32, "weight", data=lambda: in_panels(weight))
    wide = views.pad(b, (0,) * b.rank, (*batch, depth, padded(columns)))
    panels = compute(shape, lambda *i: wide[(*i[:-3], i[-2], i[-3] * PANEL + i[-1])])
    return operand(panels, dense_axes=3)


def multiply(
    grid: Sequence[Index],
    depth: Index,
    left: Pointer,
    right: Pointer,
    shape: Sequence[Index],
    place: Callable[[Index, Index, Index], Sequence[Index]],
    taps: Sequence[tuple[Index, Index]] = (),
    kind: str = "matmul",
) -> Buffer:
    """Each row is `depth` floats at `left`, repeated at up to three nested `taps` of (count, distance)."""
    nest = [(1, 0)] * (3 - len(taps)) + list(taps)
    fields = {
        f"taps[{level}].{name}": tap[part]
        for level, tap in enumerate(nest)
        for part, name in enumerate(("count", "step"))
    }
    return launch("matmul", grid, shape, place, SCRATCH, kind, depth=depth, left=left, right=right, **fields)


def matmul(a: Buffer, b: Buffer, batch: Sequence[Index]) -> Buffer:
    """[..., rows, depth] by [..., depth, columns], broadcast to `batch`."""
    *_, rows, depth = a.shape
    columns = b.shape[-1]
    left, right = operand(a), pack(b)
    # One matrix for the whole batch makes the batch's rows one tall matrix.
    shared = product(b.shape[:-2]) == 1
    outer, inner = ((), (*batch, rows)) if shared else (tuple(batch), (rows,))
    grid = product(outer), product(inner), columns

    def row_index(item: Index, row: Index) -> tuple[Index, ...]:
        return *unflatten(item, outer), *unflatten(row, inner)

    def paired(index: Sequence[Index], shape: Sequence[Index]) -> list[Index]:
        return [0 if size == 1 else i for i, size in zip(index[len(index) - len(shape) :], shape, strict=True)]

    return multiply(
        grid,
        depth,
        pointer(grid[:2], left, lambda item, row: (*paired(row_index(item, row), a.shape[:-1]), 0)),
        pointer(grid[:1], right, lambda item: (*paired(row_index(item, 0)[:-1], b.shape[:-2]), 0, 0, 0)),
        (*batch, rows, columns),
        lambda item, row, column: (*row_index(item, row), column),
    )
