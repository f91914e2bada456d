"""Where a mask is true. How many such places there are depends on the data, unless the mask is a constant."""

import functools

import torch

from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, origin, shared, update
from opcarve.native.ir.constants import known
from opcarve.native.ir.data_sizes import counted, last_or_zero
from opcarve.native.ir.index import Index, unflatten
from opcarve.native.ir.values import Value, branch, count, lookup, ordered, where
from opcarve.native.lowering.reductions import scan
from opcarve.native.lowering.registry import Result, aten, lowers


def _true_first(mask: Buffer) -> tuple[Buffer, Value]:
    """A buffer that starts with the row-major positions of the true elements, and how many those are."""
    flat = views.reshape(views.convert(mask, torch.bool), (mask.count,))
    running = scan(flat, 0, lambda a, b: a + b, torch.int64)
    places = Buffer(flat.shape, torch.int64, pinned=True)

    # A false element goes where the next true one will overwrite it, so the loop needs no branch.
    def change(i: Index) -> tuple[list[Index], Value]:
        return [lookup(running[i] - flat[i].to(torch.int64), flat.count, False, origin())], count(i)

    update(places, flat.shape, change)
    return places, last_or_zero(running)


def true_places(mask: Buffer) -> Buffer:
    """The row-major positions of the true elements."""
    if mask.known is not None:
        return known(mask.known.flatten().nonzero()[:, 0])
    if mask.count == 0:
        return views.filled((0,), 0, torch.int64)

    def find() -> Buffer:
        places, found = _true_first(mask)
        return compute((counted(found, most=mask.count),), lambda i: places[i])

    return shared(("true places", mask), find)


def _coordinate(place: Value, mask: Buffer, axis: int) -> Value:
    return place if mask.rank == 1 else count(unflatten(lookup(place, mask.count, False, origin()), mask.shape)[axis])


def true_coordinates(mask: Buffer) -> list[Buffer]:
    """For each axis, the true elements' positions along it."""
    places = true_places(mask)

    def along(axis: int) -> Buffer:
        return compute(places.shape, lambda i: _coordinate(places[i], mask, axis))

    return [along(axis) for axis in range(mask.rank)]


def _row_of_coordinates(place: Value, mask: Buffer, column: Index) -> Value:
    def later(chosen: Value, axis: int) -> Value:
        return where(ordered(axis, column), _coordinate(place, mask, axis), chosen)

    return functools.reduce(later, range(mask.rank), count(0))


@lowers(aten.nonzero.default)
def nonzero(x: Buffer) -> Buffer:
    places = true_places(x)
    return compute((places.count, x.rank), lambda i, column: _row_of_coordinates(places[i], x, column))


@lowers(aten.nonzero_static.default)
def nonzero_static(x: Buffer, _size: Index, filler: int, *, out: Result) -> Buffer:
    places, found = _true_first(x)
    return compute(
        out.shape, lambda i, column: branch(count(i) < found, _row_of_coordinates(places[i], x, column), filler)
    )
