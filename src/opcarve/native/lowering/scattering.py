"""Lowerings of writes at positions that come from data. Every position is checked."""

from collections.abc import Sequence
from typing import Any

import torch

from opcarve.native.ir import dtypes, views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, pinned_copy, update
from opcarve.native.ir.data_sizes import checked
from opcarve.native.ir.index import Index, product
from opcarve.native.ir.offsets import flatten, unflatten
from opcarve.native.ir.values import Combine, Operand, Value, apply, branch, constant, identity, where
from opcarve.native.ir.views import at_least_1d, axis_of, with_item
from opcarve.native.lowering.arithmetic import floor_divide
from opcarve.native.lowering.indexing import advanced_index, is_mask, require_broadcast
from opcarve.native.lowering.registry import Result, aten, lowers
from opcarve.native.lowering.scans import running_count

_COMBINES: dict[str, Combine] = {
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "maximum",
    "amin": "minimum",
}
"""The primitive for each of torch's names for a reduction."""


def _broadcast_values(values: Buffer, index: Sequence[Index]) -> Value:
    """Return the element of an assignment's right side, which may have more axes than the left if they are 1 long."""
    return views.broadcast(values, (*(0,) * values.rank, *index))


def _put_under_mask(x: Buffer, indices: Sequence[Buffer | None], values: Buffer, accumulate: bool) -> Buffer | None:
    """Lower `x[mask] = values` as a `where`, with no counting, if every selected element gets the same values."""
    *skipped, mask = indices
    assert mask is not None
    first = len(skipped)
    end = first + mask.rank
    axes_after_mask = x.rank - end
    leading_sizes = values.shape[: max(values.rank - axes_after_mask, 0)]
    if any(index is not None for index in skipped) or any(size != 1 for size in leading_sizes):
        return None
    require_broadcast(mask.shape, x.shape[:end])

    def element(*index: Index) -> Value:
        value = _broadcast_values(values, index[end:]).to(x.dtype)
        return where(mask[index[first:end]].to(torch.bool), x[index] + value if accumulate else value, x[index])

    return compute(x.shape, element)


@lowers(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(x: Buffer, indices: Sequence[Buffer | None], values: Buffer, accumulate: bool) -> Buffer:
    if is_mask(indices[-1]) and (filled := _put_under_mask(x, indices, values, accumulate)):
        return filled
    selection = advanced_index(x, indices)
    result = pinned_copy(x)
    require_broadcast(values.shape, selection.shape)

    def write(*index: Index) -> tuple[Sequence[Index], Value]:
        target = selection.source(index)
        value = _broadcast_values(values, index).to(x.dtype)
        return target, result[target] + value if accumulate else value

    update(result, selection.shape, write)
    return result


def _put_along(x: Buffer, dim: int, indices: Buffer, source: Buffer, *, wraps: bool, accumulate: bool) -> Buffer:
    """Write the slices of `source` along `dim` at the given positions of `x`."""
    axis = axis_of(x, dim)
    result = pinned_copy(at_least_1d(x))
    indices = at_least_1d(indices)
    written_shape = with_item(result.shape, axis, indices.count)
    require_broadcast(source.shape, written_shape)

    def write(*index: Index) -> tuple[Sequence[Index], Value]:
        target = with_item(index, axis, checked(indices[index[axis]], result.shape[axis], wraps=wraps))
        value = views.broadcast(source, index).to(x.dtype)
        return target, result[target] + value if accumulate else value

    update(result, written_shape, write)
    return result if x.rank else views.reshape(result, ())


# torch decomposes these three into `index_put`, which wraps a negative position. In eager only `index_fill` does.
@lowers(aten.index_copy.default)
def index_copy(x: Buffer, dim: int, indices: Buffer, source: Buffer) -> Buffer:
    return _put_along(x, dim, indices, source, wraps=False, accumulate=False)


@lowers(aten.index_add.default)
def index_add(x: Buffer, dim: int, indices: Buffer, source: Buffer, alpha: Operand) -> Buffer:
    dtype = dtypes.computed_in(x.dtype)
    scaled = compute(source.shape, lambda *index: source[index].to(dtype) * constant(alpha, dtype))
    return _put_along(x, dim, indices, scaled, wraps=False, accumulate=True)


@lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Buffer, dim: int, indices: Buffer, value: Buffer | Operand) -> Buffer:
    source = value if isinstance(value, Buffer) else views.filled((), value, x.dtype)
    return _put_along(x, dim, indices, source, wraps=True, accumulate=False)


@lowers(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(
    x: Buffer, indices: Buffer, area: Sequence[Index], _stride: Any = (), _padding: Any = (), *, out: Result
) -> Buffer:
    planes = x.shape[: -len(area)]
    flat_shape = *planes, product(x.shape[-len(area) :])
    flat_indices, values = views.reshape(indices, flat_shape), views.reshape(x, flat_shape)
    zeros = views.filled((*planes, product(area)), 0, x.dtype)
    return views.reshape(scatter(zeros, -1, flat_indices, values), out.shape)


@lowers(aten.put.default)
def put(x: Buffer, indices: Buffer, values: Buffer, accumulate: bool) -> Buffer:
    if indices.count == 0:
        return x
    result = index_put(views.flattened(x), [views.flattened(indices)], views.flattened(values), accumulate)
    return views.reshape(result, x.shape)


def _scatter_into(result: Buffer, dim: int, indices: Buffer, source: Buffer | Operand, combine: Combine | None) -> None:
    if indices.count == 0:
        return
    axis = axis_of(result, dim)
    indices = at_least_1d(indices)
    values = at_least_1d(source) if isinstance(source, Buffer) else views.filled(indices.shape, source, result.dtype)

    def write(*index: Index) -> tuple[Sequence[Index], Value]:
        target = with_item(index, axis, checked(indices[index], result.shape[axis]))
        value = values[index].to(result.dtype)
        return target, apply(combine, result[target], value) if combine else value

    update(result, indices.shape, write)


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(x: Buffer, dim: int, indices: Buffer, source: Buffer | Operand, reduction: str | None = None) -> Buffer:
    result = pinned_copy(at_least_1d(x), dtypes.computed_in(x.dtype))
    _scatter_into(result, dim, indices, source, _COMBINES[reduction] if reduction else None)
    return views.convert(result if x.rank else views.reshape(result, ()), x.dtype)


@lowers(aten.scatter_add.default)
def scatter_add(x: Buffer, dim: int, indices: Buffer, source: Buffer) -> Buffer:
    return scatter(x, dim, indices, source, "add")


@lowers(aten.scatter_reduce.two)
def scatter_reduce(x: Buffer, dim: int, indices: Buffer, source: Buffer, reduction: str, include_self: bool) -> Buffer:
    start = x if include_self else scatter(x, dim, indices, identity(_COMBINES[reduction], x.dtype))
    result = scatter(start, dim, indices, source, reduction)
    if reduction != "mean":
        return result
    counts = scatter(views.filled(x.shape, include_self, torch.int64), dim, indices, 1, "add")

    def mean(*index: Index) -> Value:
        divisor = apply("maximum", counts[index], 1).to(x.dtype)
        return result[index] / divisor if x.dtype in dtypes.FLOATS else floor_divide(result[index], divisor)

    return compute(x.shape, mean)


@lowers(aten.index_reduce.default)
def index_reduce(x: Buffer, dim: int, indices: Buffer, source: Buffer, reduction: str, include_self: bool) -> Buffer:
    axis = axis_of(x, dim)
    positions, values = at_least_1d(indices), at_least_1d(source)
    by_element = compute(values.shape, lambda *index: positions[index[axis]])
    return scatter_reduce(x, dim, by_element, values, reduction, include_self)


@lowers(aten.masked_scatter)
def masked_scatter(x: Buffer, mask: Buffer, source: Buffer, *, out: Result) -> Buffer:
    flat_mask = views.flattened(views.expand(mask, out.shape))
    true_so_far = running_count(flat_mask)

    def element(*index: Index) -> Value:
        offset = flatten(index, out.shape)
        value = source[unflatten(checked(true_so_far[offset] - 1, source.count), source.shape)]
        return branch(constant(flat_mask[offset], torch.bool), value, views.broadcast(x, index))

    return compute(out.shape, element)
