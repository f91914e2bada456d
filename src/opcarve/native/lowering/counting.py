"""Lowerings that find distinct values, count values, and repeat by counts."""

import torch

from opcarve.common.torch_private.oldest import IS_2_12
from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import Unsupported, compute, origin, result_of
from opcarve.native.ir.data_sizes import checked, counted, last_or_zero, require
from opcarve.native.ir.dtypes import FULL_FLOATS
from opcarve.native.ir.index import UNBOUNDED, Index, maximum, product
from opcarve.native.ir.steps import Sort
from opcarve.native.ir.values import Checked, Value, apply, branch, constant, count, equal, ordered, reduce, where
from opcarve.native.lowering.indexing import index_select
from opcarve.native.lowering.masks import true_offsets
from opcarve.native.lowering.registry import Result, aten, lowers
from opcarve.native.lowering.scans import running_count
from opcarve.native.lowering.scattering import scatter

MAX_COMPARED = 64
"""The most elements in a slice that `unique` compares along an axis, since it sorts once for each of them."""


def _rows_at(x: Buffer, indices: Buffer) -> Buffer:
    return index_select(x, 0, indices, out=Result((indices.count, *x.shape[1:]), x.dtype))


def _lexicographic_order(rows: Buffer) -> Buffer:
    """Return the order that sorts a matrix's rows, by a stable sort on each column from the last to the first."""
    length, width = rows.shape
    if not isinstance(width, int) or width > MAX_COMPARED:
        raise Unsupported(f"slices of a dynamic size, or of more than {MAX_COMPARED} elements, are not supported")

    def sorted_by_column(order: Buffer, column: int) -> Buffer:
        keys = compute((length,), lambda i: rows[checked(order[i], length), column])
        return _rows_at(order, result_of(Sort(keys, length, descending=False)))

    order = compute((length,), count)
    for column in reversed(range(width)):
        order = sorted_by_column(order, column)
    return order


def _runs(rows: Buffer) -> tuple[Buffer, Buffer, Buffer]:
    """Find the runs of equal rows. Return each run's first row, the run that each row is in, and each run's length."""
    length, width = rows.shape

    def differs_from_previous(i: Index) -> Value:
        return reduce("maximum", (width,), lambda column: ~equal(rows[i, column], rows[maximum(i - 1, 0), column]))

    starts_run = compute((length,), lambda i: ordered(i, 0) | differs_from_previous(i))
    starts = true_offsets(starts_run)
    runs_so_far = running_count(starts_run)

    def run_length(run: Index) -> Value:
        end = branch(ordered(run + 2, starts.count), starts[run + 1], count(length))
        return end - starts[run]

    run_lengths = compute(starts.shape, run_length)
    return _rows_at(rows, starts), compute((length,), lambda i: runs_so_far[i] - 1), run_lengths


def _distinct(x: Buffer, dim: int | None, *, sort: bool, with_inverse: bool, with_counts: bool) -> list[Buffer | None]:
    """Return the distinct values or slices, their inverse and their counts. Unsorted, only neighbours are merged."""
    slices = views.flattened(x) if dim is None else views.move_axis(x, dim, 0)
    length, *slice_shape = slices.shape
    rows = views.reshape(slices, (length, product(slice_shape)))
    order = _lexicographic_order(rows) if sort else None
    distinct_rows, inverse, counts = _runs(_rows_at(rows, order) if order else rows)
    values = views.reshape(distinct_rows, (distinct_rows.shape[0], *slice_shape))
    if order:
        inverse = scatter(views.filled((length,), 0, torch.int64), 0, order, inverse)
    if dim is None:
        inverse = views.reshape(inverse, x.shape)
    else:
        values = views.move_axis(values, 0, dim)
    return [values, inverse if with_inverse else None, counts if with_counts else None]


@lowers(aten._unique2.default)
def unique(x: Buffer, _sorted: bool, inverse: bool, counts: bool) -> list[Buffer | None]:
    return _distinct(x, None, sort=True, with_inverse=inverse, with_counts=counts)


@lowers(aten._unique.default)
def unique_without_counts(x: Buffer, _sorted: bool, inverse: bool) -> list[Buffer | None]:
    return _distinct(x, None, sort=True, with_inverse=inverse, with_counts=False)[:2]


@lowers(aten.unique_dim.default)
def unique_along(x: Buffer, dim: int, _sorted: bool, inverse: bool, counts: bool) -> list[Buffer | None]:
    return _distinct(x, dim, sort=True, with_inverse=inverse, with_counts=counts)


@lowers(aten.unique_consecutive.default)
def unique_consecutive(x: Buffer, inverse: bool, counts: bool, dim: int | None) -> list[Buffer | None]:
    return _distinct(x, dim, sort=False, with_inverse=inverse, with_counts=counts)


def _checked_counts(x: Buffer, what: str) -> Buffer:
    """Return a vector as int64s, and fail the run if one of them cannot be a size."""

    def element(i: Index) -> Value:
        value = x[i].to(torch.int64)
        return Checked((value >= 0) & (value < UNBOUNDED), value, f"{what} is negative, or 2^31 or more", origin())

    return compute(x.shape, element)


def segment_ids(ends: Buffer, length: Index) -> Buffer:
    """Return the segment of each of `length` positions, given where the segments end. No end may be past `length`."""
    ends_at = scatter(views.filled((length + 1,), 0, torch.int64), 0, ends, 1, "add")
    return running_count(compute((length,), lambda i: ends_at[i]))


@lowers(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Buffer, output_size: Index | None) -> Buffer:
    ends = running_count(_checked_counts(views.at_least_1d(repeats), "a number of repeats"))
    if output_size is None:
        return segment_ids(ends, counted(last_or_zero(ends)))
    require(equal(last_or_zero(ends), count(output_size)), "the repeats do not add up to output_size")
    return segment_ids(ends, output_size)


@lowers(aten.bincount.default)
def bincount(x: Buffer, weights: Buffer | None, min_length: Index) -> Buffer:
    if weights and IS_2_12:
        raise Unsupported("with weights, torch 2.12 traces its result as integers; use torch 2.13 or later")
    bins = _checked_counts(x, "a value to count")
    length = counted(apply("maximum", reduce("maximum", bins.shape, lambda i: bins[i] + 1), count(min_length)))
    if weights is None:
        return scatter(views.filled((length,), 0, torch.int64), 0, bins, 1, "add")
    dtype = torch.float32 if weights.dtype == torch.float32 else torch.float64
    return scatter(views.filled((length,), 0, dtype), 0, bins, weights, "add")


@lowers(aten.histc.default, dtypes=FULL_FLOATS)
def histc(x: Buffer, bins: Index, low: float, high: float) -> Buffer:
    flat = views.flattened(x)
    first, last = constant(low, x.dtype), constant(high, x.dtype)
    if low == high:  # This asks for the range of the data.
        has_elements = ordered(1, x.count)
        first = where(has_elements, reduce("minimum", flat.shape, lambda i: flat[i]), first)
        last = where(has_elements, reduce("maximum", flat.shape, lambda i: flat[i]), last)
        require(equal((last - first) * 0, 0), "the range of the values is not finite")
    margin = equal(first, last).to(x.dtype)  # A range of one point is widened by 1 on each side.
    start = compute((), lambda: first - margin)[()]
    end = compute((), lambda: last + margin)[()]

    def bin_of(i: Index) -> Value:
        """Values outside the range go to one more bin, which is dropped."""
        position = ((flat[i] - start) * bins / (end - start)).to(torch.int64)
        return where((flat[i] >= start) & (flat[i] <= end), apply("minimum", position, bins - 1), bins)

    counts = scatter(views.filled((bins + 1,), 0, x.dtype), 0, compute(flat.shape, bin_of), 1, "add")
    return compute((bins,), lambda i: counts[i])
