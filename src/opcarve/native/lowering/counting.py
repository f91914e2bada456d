"""Distinct values, counts of values, and repeats by counts."""

import torch

from opcarve.common.torch_private.oldest import IS_2_12
from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import Unsupported, compute, origin, result_of
from opcarve.native.ir.data_sizes import counted, last_or_zero, require
from opcarve.native.ir.dtypes import FLOATS
from opcarve.native.ir.index import UNBOUNDED, Index, maximum, product
from opcarve.native.ir.steps import Sort
from opcarve.native.ir.values import Checked, Value, apply, branch, constant, count, equal, ordered, reduce, where
from opcarve.native.lowering.indexing import checked, index_select, scatter
from opcarve.native.lowering.masks import true_places
from opcarve.native.lowering.reductions import scan
from opcarve.native.lowering.registry import Result, aten, lowers

MAX_COMPARED = 64
"""`unique` along an axis sorts once for each element of a slice."""


def _taken(x: Buffer, chosen: Buffer) -> Buffer:
    return index_select(x, 0, chosen, out=Result((chosen.count, *x.shape[1:]), x.dtype))


def _running_total(x: Buffer) -> Buffer:
    return scan(x, 0, lambda a, b: a + b, torch.int64)


def _row_order(rows: Buffer) -> Buffer:
    """Stable sorts by each column, from the last to the first, put the rows in dictionary order."""
    length, width = rows.shape
    if not isinstance(width, int) or width > MAX_COMPARED:
        raise Unsupported(f"slices of a dynamic size, or of more than {MAX_COMPARED} elements, are not supported")

    def by_column(order: Buffer, column: int) -> Buffer:
        keys = compute((length,), lambda i: rows[checked(order[i], length), column])
        return _taken(order, result_of(Sort(keys, length, descending=False)))

    order = compute((length,), count)
    for column in reversed(range(width)):
        order = by_column(order, column)
    return order


def _runs(rows: Buffer) -> tuple[Buffer, Buffer, Buffer]:
    """Of the runs of equal rows: each one's first row, the run that each row is in, and each one's length."""
    length, width = rows.shape

    def differs(i: Index) -> Value:
        return reduce("maximum", (width,), lambda column: ~equal(rows[i, column], rows[maximum(i - 1, 0), column]))

    begins = compute((length,), lambda i: ordered(i, 0) | differs(i))
    starts, begun = true_places(begins), _running_total(begins)
    lengths = compute(
        starts.shape, lambda i: branch(ordered(i + 2, starts.count), starts[i + 1], count(length)) - starts[i]
    )
    return _taken(rows, starts), compute((length,), lambda i: begun[i] - 1), lengths


def _distinct(x: Buffer, dim: int | None, *, sort: bool, wanted: tuple[bool, bool]) -> list[Buffer | None]:
    """The values, and where `wanted`, the inverse and the counts."""
    slices = views.reshape(x, (x.count,)) if dim is None else views.move_axis(x, dim, 0)
    length, *rest = slices.shape
    rows = views.reshape(slices, (length, product(rest)))
    order = _row_order(rows) if sort else None
    firsts, inverse, counts = _runs(_taken(rows, order) if order else rows)
    values = views.reshape(firsts, (firsts.shape[0], *rest))
    if order:
        inverse = scatter(views.filled((length,), 0, torch.int64), 0, order, inverse)
    if dim is None:
        inverse = views.reshape(inverse, x.shape)
    else:
        values = views.move_axis(values, 0, dim)
    return [values, inverse if wanted[0] else None, counts if wanted[1] else None]


@lowers(aten._unique2.default)
def unique(x: Buffer, _sorted: bool, inverse: bool, counts: bool) -> list[Buffer | None]:
    return _distinct(x, None, sort=True, wanted=(inverse, counts))


@lowers(aten._unique.default)
def unique_without_counts(x: Buffer, _sorted: bool, inverse: bool) -> list[Buffer | None]:
    return _distinct(x, None, sort=True, wanted=(inverse, False))[:2]


@lowers(aten.unique_dim.default)
def unique_along(x: Buffer, dim: int, _sorted: bool, inverse: bool, counts: bool) -> list[Buffer | None]:
    return _distinct(x, dim, sort=True, wanted=(inverse, counts))


@lowers(aten.unique_consecutive.default)
def unique_consecutive(x: Buffer, inverse: bool, counts: bool, dim: int | None) -> list[Buffer | None]:
    return _distinct(x, dim, sort=False, wanted=(inverse, counts))


def _as_counts(x: Buffer, what: str) -> Buffer:
    def element(i: Index) -> Value:
        value = x[i].to(torch.int64)
        return Checked((value >= 0) & (value < UNBOUNDED), value, f"{what} is negative, or 2^31 or more", origin())

    return compute(x.shape, element)


def owners(ends: Buffer, length: Index) -> Buffer:
    """For each of `length` places, how many of the `ends` are at or before it. None may be past `length`."""
    marks = scatter(views.filled((length + 1,), 0, torch.int64), 0, ends, 1, "add")
    return _running_total(compute((length,), lambda i: marks[i]))


@lowers(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Buffer, size: Index | None) -> Buffer:
    ends = _running_total(_as_counts(views.at_least_1d(repeats), "a number of repeats"))
    if size is not None:
        require(equal(last_or_zero(ends), count(size)), "the repeats do not add up to output_size")
    return owners(ends, counted(last_or_zero(ends)) if size is None else size)


@lowers(aten.bincount.default)
def bincount(x: Buffer, weights: Buffer | None, least: Index) -> Buffer:
    if weights and IS_2_12:
        raise Unsupported("with weights, torch 2.12 traces its result as integers; use torch 2.13 or later")
    bins = _as_counts(x, "a value to count")
    length = counted(apply("maximum", reduce("maximum", bins.shape, lambda i: bins[i] + 1), count(least)))
    dtype = torch.int64 if weights is None else torch.float32 if weights.dtype == torch.float32 else torch.float64
    return scatter(views.filled((length,), 0, dtype), 0, bins, weights or 1, "add")


@lowers(aten.histc.default, dtypes=FLOATS - {torch.float16, torch.bfloat16})
def histc(x: Buffer, bins: Index, low: float, high: float) -> Buffer:
    flat = views.reshape(x, (x.count,))
    first, last = constant(low, x.dtype), constant(high, x.dtype)
    if low == high:
        least, most = (reduce(how, flat.shape, lambda i: flat[i]) for how in ("minimum", "maximum"))
        first, last = where(ordered(1, x.count), least, first), where(ordered(1, x.count), most, last)
        require(equal((last - first) * 0, 0), "the range of the values is not finite")
    margin = equal(first, last).to(x.dtype)
    start, end = (compute((), lambda value=value: value) for value in (first - margin, last + margin))

    def bin_of(i: Index) -> Value:
        """Values outside the range go to one more bin, which is dropped."""
        place = ((flat[i] - start[()]) * bins / (end[()] - start[()])).to(torch.int64)
        return where((flat[i] >= start[()]) & (flat[i] <= end[()]), apply("minimum", place, bins - 1), bins)

    counts = scatter(views.filled((bins + 1,), 0, x.dtype), 0, compute(flat.shape, bin_of), 1, "add")
    return compute((bins,), lambda i: counts[i])
