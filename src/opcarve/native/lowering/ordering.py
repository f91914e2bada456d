"""Lowerings of sorting, and of what is read from sorted values."""

import math
from collections.abc import Sequence

import torch

from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import Unsupported, compute, result_of
from opcarve.native.ir.data_sizes import checked, require, require_elements
from opcarve.native.ir.index import Index, depends_on_data, interval, maximum
from opcarve.native.ir.steps import Sort
from opcarve.native.ir.values import Value, apply, count, equal, is_nan, ordered, reduce, where
from opcarve.native.lowering.registry import Result, aten, common_dtype, lowers
from opcarve.native.lowering.scans import running_maximum


def _as_rows(x: Buffer, dim: int) -> Buffer:
    """Return `x` with `dim` as its last axis. A scalar becomes one row of one element."""
    return views.move_axis(views.at_least_1d(x), dim if x.rank else 0, -1)


def _first_sorted(x: Buffer, dim: int, descending: bool, out: Result) -> list[Buffer]:
    """Return as many of the sorted values along `dim` as the result has room for, and their positions."""
    rows = _as_rows(x, dim)
    length = rows.shape[-1]
    wanted = out.shape[dim] if x.rank else 1
    if depends_on_data(wanted, length):
        require(ordered(wanted, length), "the data leaves fewer elements than are asked for")
    order = result_of(Sort(rows, wanted, descending=descending))
    values = compute(order.shape, lambda *index: rows[(*index[:-1], checked(order[index], length))])
    return [views.reshape(views.move_axis(result, -1, dim), out.shape) for result in (values, order)]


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


def _values_and_positions(rows: Buffer, positions: Buffer, out: Result) -> list[Buffer]:
    """Return the value at one position of each row, and that position."""
    values = compute(positions.shape, lambda *row: rows[(*row, checked(positions[row], rows.shape[-1]))])
    return [views.reshape(values, out.shape), views.reshape(positions, out.shape)]


def _lower_median(op_of_all: object, op_along_axis: object, *, skips_nan: bool) -> None:
    @lowers(op_along_axis)
    def along_axis(x: Buffer, dim: int, _keepdim: bool, *, out: Result) -> list[Buffer]:
        rows = _as_rows(x, dim)
        *outer, length = rows.shape
        require_elements(length)
        order = result_of(Sort(rows, length, descending=False))

        def position(*row: Index) -> Value:
            non_nans = reduce("add", (length,), lambda k: (~is_nan(rows[(*row, k)])).to(torch.int64))
            middle = apply("quotient", where(non_nans > 0, non_nans, count(length)) - 1, 2)
            # NaNs are sorted last, so the first of them follows the numbers.
            rank = middle if skips_nan else where(non_nans < count(length), non_nans, middle)
            return order[(*row, checked(rank, length))]

        return _values_and_positions(rows, compute(outer, position), out)

    @lowers(op_of_all)
    def of_all(x: Buffer, *, out: Result) -> Buffer:
        flat = views.flattened(x)
        may_be_empty = interval(x.count)[0] == 0
        if may_be_empty:
            if not x.dtype.is_floating_point:
                raise Unsupported("the median of integers that may be none is not supported")
            flat = views.pad(flat, (0,), (maximum(x.count, 1),), math.nan)  # As in eager, no elements give NaN.
        return along_axis(flat, 0, False, out=out)[0]


_lower_median(aten.median.default, aten.median.dim, skips_nan=False)
_lower_median(aten.nanmedian.default, aten.nanmedian.dim, skips_nan=True)


@lowers(aten.kthvalue.default)
def kthvalue(x: Buffer, k: Index, dim: int, _keepdim: bool, *, out: Result) -> list[Buffer]:
    rows = _as_rows(x, dim)
    order = result_of(Sort(rows, k, descending=False))
    return _values_and_positions(rows, compute(rows.shape[:-1], lambda *row: order[(*row, k - 1)]), out)


@lowers(aten.mode.default)
def mode(x: Buffer, dim: int, _keepdim: bool, *, out: Result) -> list[Buffer]:
    """Give the least of the commonest values, and its last position. Eager leaves open which position it gives."""
    rows = _as_rows(x, dim)
    length = rows.shape[-1]
    values, order = _first_sorted(rows, -1, False, Result(rows.shape, x.dtype))

    def position_if_run_starts(*index: Index) -> Value:
        *row, k = index
        return where(equal(values[index], values[(*row, maximum(k - 1, 0))]), 0, count(k))

    run_starts = running_maximum(compute(rows.shape, position_if_run_starts), -1)

    def position(*row: Index) -> Value:
        # The first of the longest runs ends where the distance from a run's start is first at its largest. One number
        # holds both: that distance, and below it the position counted from the end.
        best = reduce("maximum", (length,), lambda k: (count(k) - run_starts[(*row, k)]) * length + (length - 1 - k))
        return order[(*row, checked(count(length - 1) - apply("rem", best, length), length))]

    return _values_and_positions(rows, compute(rows.shape[:-1], position), out)


@lowers(aten.searchsorted.Tensor)
def searchsorted(
    rows: Buffer, values: Buffer, _int32: bool, right: bool, side: str | None, sorter: Buffer | None, *, out: Result
) -> Buffer:
    """Bisect exactly as eager does, so that rows which hold NaN or are not sorted give its answers too."""
    length = rows.shape[-1]
    shortest, longest = interval(length)
    if length != 0 and shortest == 0:
        raise Unsupported("a dynamic length that may be 0 is not supported")
    dtype = common_dtype([rows, values])
    goes_right_of_equals = right or side == "right"

    def halved(low: Buffer, high: Buffer) -> tuple[Buffer, Buffer]:
        def new_ends(index: Sequence[Index]) -> tuple[Value, Value]:
            row = index[: rows.rank - 1]
            middle = apply("quotient", low[index] + high[index], 2)
            position = checked(apply("minimum", middle, count(length - 1)), length)
            if sorter:
                position = checked(sorter[(*row, position)], length)
            pivot, value = rows[(*row, position)].to(dtype), values[index].to(dtype)
            goes_left = (pivot > value if goes_right_of_equals else pivot >= value) | (low[index] >= high[index])
            return where(goes_left, low[index], middle + 1), where(goes_left, middle, high[index])

        new_low = compute(out.shape, lambda *index: new_ends(index)[0])
        new_high = compute(out.shape, lambda *index: new_ends(index)[1])
        return new_low, new_high

    low = views.filled(out.shape, 0, torch.int64)
    high = views.filled(out.shape, length, torch.int64)
    for _ in range(longest.bit_length()):
        low, high = halved(low, high)
    return low


@lowers(aten.searchsorted.Scalar)
def search_for_number(
    rows: Buffer, number: float, int32: bool, right: bool, side: str | None, sorter: Buffer | None, *, out: Result
) -> Buffer:
    dtype = common_dtype([rows, number])
    return searchsorted(rows, views.filled((), number, dtype), int32, right, side, sorter, out=out)


@lowers(aten.bucketize.Tensor)
def bucketize(values: Buffer, boundaries: Buffer, int32: bool, right: bool, *, out: Result) -> Buffer:
    return searchsorted(boundaries, values, int32, right, None, None, out=out)
