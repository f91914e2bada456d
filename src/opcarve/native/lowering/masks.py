"""Find where a mask is true. The number of such positions depends on the data, unless the mask is a constant."""

import torch

from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, shared, update
from opcarve.native.ir.constants import known
from opcarve.native.ir.data_sizes import checked, counted, last_or_zero
from opcarve.native.ir.index import Index
from opcarve.native.ir.offsets import unflatten
from opcarve.native.ir.values import Value, branch, count, ordered, where
from opcarve.native.lowering.registry import Result, aten, lowers
from opcarve.native.lowering.scans import running_count


def _compacted_offsets(mask: Buffer) -> tuple[Buffer, Value]:
    """Return a buffer that starts with the row-major offsets of the true elements, and how many those are."""
    flat = views.flattened(views.convert(mask, torch.bool))
    true_so_far = running_count(flat)
    offsets = Buffer(flat.shape, torch.int64, pinned=True)

    def write(i: Index) -> tuple[list[Index], Value]:
        # A false element goes where the next true one will overwrite it, so the loop needs no branch.
        return [checked(true_so_far[i] - flat[i].to(torch.int64), flat.count)], count(i)

    update(offsets, flat.shape, write)
    return offsets, last_or_zero(true_so_far)


def true_offsets(mask: Buffer) -> Buffer:
    """Return the row-major offsets of the true elements."""
    if mask.known is not None:
        return known(mask.known.flatten().nonzero()[:, 0])
    if mask.count == 0:
        return views.filled((0,), 0, torch.int64)

    def find() -> Buffer:
        offsets, true_count = _compacted_offsets(mask)
        return compute((counted(true_count, most=mask.count),), lambda i: offsets[i])

    return shared(("true offsets", mask), find)


def _coordinate(offset: Value, mask: Buffer, axis: int) -> Value:
    return offset if mask.rank == 1 else count(unflatten(checked(offset, mask.count), mask.shape)[axis])


def true_coordinates(mask: Buffer) -> list[Buffer]:
    """Return, for each axis, the true elements' positions along it."""
    offsets = true_offsets(mask)

    def along(axis: int) -> Buffer:
        return compute(offsets.shape, lambda i: _coordinate(offsets[i], mask, axis))

    return [along(axis) for axis in range(mask.rank)]


def _coordinate_in_column(offset: Value, mask: Buffer, column: Index) -> Value:
    """Return an element of `nonzero`'s result: the coordinate on an axis that is known only inside the loop."""
    coordinate = count(0)
    for axis in range(mask.rank):
        coordinate = where(ordered(axis, column), _coordinate(offset, mask, axis), coordinate)
    return coordinate


@lowers(aten.nonzero.default)
def nonzero(x: Buffer) -> Buffer:
    offsets = true_offsets(x)
    return compute((offsets.count, x.rank), lambda row, column: _coordinate_in_column(offsets[row], x, column))


@lowers(aten.nonzero_static.default)
def nonzero_static(x: Buffer, _size: Index, filler: int, *, out: Result) -> Buffer:
    offsets, true_count = _compacted_offsets(x)

    def element(row: Index, column: Index) -> Value:
        return branch(count(row) < true_count, _coordinate_in_column(offsets[row], x, column), filler)

    return compute(out.shape, element)
