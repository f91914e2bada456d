"""Sorting, and what is read from sorted values."""

import math

import torch

from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import Unsupported, compute, result_of
from opcarve.native.ir.data_sizes import require, require_elements
from opcarve.native.ir.index import Index, depends_on_data, interval, maximum
from opcarve.native.ir.steps import Sort
from opcarve.native.ir.values import Value, apply, count, equal, is_nan, ordered, reduce, where
from opcarve.native.lowering.indexing import checked
from opcarve.native.lowering.reductions import scan
from opcarve.native.lowering.registry import Result, aten, common_dtype, lowers


def _first_sorted(x: Buffer, dim: int, descending: bool, out: Result) -> list[Buffer]:
    rows = views.move_axis(views.at_least_1d(x), dim if x.rank else 0, -1)
    wanted = out.shape[dim] if x.rank else 1
    if depends_on_data(wanted, rows.shape[-1]):
        require(ordered(wanted, rows.shape[-1]), "the data leaves fewer elements than are asked for")
    order = result_of(Sort(rows, wanted, descending=descending))
    values = compute(order.shape, lambda *i: rows[(*i[:-1], checked(order[i], rows.shape[-1]))])
    return [views.reshape(views.move_axis(each, -1, dim), out.shape) for each in (values, order)]


@lowers(aten.sort.default)
def sort(x: Buffer, dim: int, descending: bool, *, out: Result) -> list[Buffer]:
    return _first_sorted(x, dim, descending, out)


@lowers(aten.sort.stable)
def stable_sort(x: Buffer, _stable: bool | None, dim: int, descending: bool, *, out: Result) -> list[Buffer]:
    return _first_sorted(x, dim, descending, out)


@lowers(aten.topk)
def topk(x: Buffer, _k: Index, dim: int, largest: bool, _sorted: bool, *, out: Result) -> list[Buffer]:
    """Eager leaves the order of equal values open; here the earlier one comes first."""
    return _first_sorted(x, dim, largest, out)


def _picked(rows: Buffer, chosen: Buffer, out: Result) -> list[Buffer]:
    """One value of each row, and its position."""
    values = compute(chosen.shape, lambda *row: rows[(*row, checked(chosen[row], rows.shape[-1]))])
    return [views.reshape(each, out.shape) for each in (values, chosen)]


def _median(skips_nan: bool, of_all: object, along_axis: object) -> None:
    def along(x: Buffer, dim: int, _keepdim: bool, *, out: Result) -> list[Buffer]:
        rows = views.move_axis(views.at_least_1d(x), dim if x.rank else 0, -1)
        *outer, length = rows.shape
        require_elements(length)
        order = result_of(Sort(rows, length, descending=False))

        def position(*row: Index) -> Value:
            numbers = reduce("add", (length,), lambda k: (~is_nan(rows[(*row, k)])).to(torch.int64))
            middle = apply("quotient", where(numbers > 0, numbers, count(length)) - 1, 2)
            # NaNs are sorted last, so the first of them follows the numbers.
            place = middle if skips_nan else where(numbers < count(length), numbers, middle)
            return order[(*row, checked(place, length))]

        return _picked(rows, compute(outer, position), out)

    def whole(x: Buffer, *, out: Result) -> Buffer:
        flat = views.reshape(x, (x.count,))
        if interval(x.count)[0] == 0:
            if not x.dtype.is_floating_point:
                raise Unsupported("the median of integers that may be none is not supported")
            flat = views.pad(flat, (0,), (maximum(x.count, 1),), math.nan)  # As in eager, no elements give NaN.
        return along(flat, 0, False, out=out)[0]

    lowers(of_all)(whole)
    lowers(along_axis)(along)


_median(False, aten.median.default, aten.median.dim)
_median(True, aten.nanmedian.default, aten.nanmedian.dim)


@lowers(aten.kthvalue.default)
def kthvalue(x: Buffer, k: Index, dim: int, _keepdim: bool, *, out: Result) -> list[Buffer]:
    rows = views.move_axis(views.at_least_1d(x), dim if x.rank else 0, -1)
    order = result_of(Sort(rows, k, descending=False))
    return _picked(rows, compute(rows.shape[:-1], lambda *row: order[(*row, k - 1)]), out)


@lowers(aten.mode.default)
def mode(x: Buffer, dim: int, _keepdim: bool, *, out: Result) -> list[Buffer]:
    """The least of the commonest values. Eager leaves open which of its places is given; here it is the last."""
    rows = views.move_axis(views.at_least_1d(x), dim if x.rank else 0, -1)
    length = rows.shape[-1]
    values, order = _first_sorted(rows, -1, False, Result(rows.shape, x.dtype))

    def start(*at: Index) -> Value:
        return where(equal(values[at], values[(*at[:-1], maximum(at[-1] - 1, 0))]), 0, count(at[-1]))

    # The first of the longest runs ends where the distance from a run's start is first at its largest.
    starts = scan(compute(rows.shape, start), -1, lambda a, b: apply("maximum", a, b), torch.int64)

    def position(*row: Index) -> Value:
        best = reduce("maximum", (length,), lambda k: (count(k) - starts[(*row, k)]) * length + (length - 1 - k))
        return order[(*row, checked(count(length - 1) - apply("rem", best, length), length))]

    return _picked(rows, compute(rows.shape[:-1], position), out)


@lowers(aten.searchsorted.Tensor)
def searchsorted(
    rows: Buffer, wanted: Buffer, _int32: bool, right: bool, side: str | None, sorter: Buffer | None, *, out: Result
) -> Buffer:
    """Eager's own bisection, so that rows that hold NaN or are not sorted give its answers too."""
    length = rows.shape[-1]
    dtype = common_dtype([rows, wanted])
    if length != 0 and interval(length)[0] == 0:
        raise Unsupported("a dynamic length that may be 0 is not supported")

    def halve(low: Buffer, high: Buffer) -> tuple[Buffer, Buffer]:
        def ends(*index: Index) -> tuple[Value, Value]:
            row, middle = index[: rows.rank - 1], apply("quotient", low[index] + high[index], 2)
            place = checked(apply("minimum", middle, count(length - 1)), length)
            place = checked(sorter[(*row, place)], length) if sorter else place
            entry, value = rows[(*row, place)].to(dtype), wanted[index].to(dtype)
            before = (entry > value if right or side == "right" else entry >= value) | (low[index] >= high[index])
            return where(before, low[index], middle + 1), where(before, middle, high[index])

        return compute(out.shape, lambda *i: ends(*i)[0]), compute(out.shape, lambda *i: ends(*i)[1])

    low, high = (views.filled(out.shape, count(end), torch.int64) for end in (0, length))
    for _ in range(interval(length)[1].bit_length()):
        low, high = halve(low, high)
    return low


@lowers(aten.searchsorted.Scalar)
def search_for_number(
    rows: Buffer, number: float, int32: bool, right: bool, side: str | None, sorter: Buffer | None, *, out: Result
) -> Buffer:
    dtype = common_dtype([rows, number])
    return searchsorted(rows, views.filled((), number, dtype), int32, right, side, sorter, out=out)


@lowers(aten.bucketize.Tensor)
def bucketize(wanted: Buffer, boundaries: Buffer, int32: bool, right: bool, *, out: Result) -> Buffer:
    return searchsorted(boundaries, wanted, int32, right, None, None, out=out)
