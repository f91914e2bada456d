"""Lowerings of the operators that rearrange, cut, join or pad."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from opcarve.common.torch_private.symbolic_sizes import example_size
from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer, Patch
from opcarve.native.ir.building import Unsupported, compute
from opcarve.native.ir.data_sizes import as_size, checked, require, require_equal
from opcarve.native.ir.index import Index, at_most, ceil_divide, depends_on_data, maximum, minimum, total
from opcarve.native.ir.values import Operand, Value, branch, constant, inside, ordered, same
from opcarve.native.ir.views import axis_of, with_item, without_item
from opcarve.native.lowering.registry import Result, aten, lowers, prims


@lowers(aten.alias, aten.clone, aten.detach, aten.lift_fresh_copy, aten._to_copy, prims.view_of)
def same_elements(x: Buffer, *, out: Result) -> Buffer:
    return views.convert(x, out.dtype)


@lowers(aten._neg_view.default)
def negated(x: Buffer) -> Buffer:
    return compute(x.shape, lambda *index: -x[index])


@lowers(prims.convert_element_type)
def convert(x: Buffer, _dtype: Any, *, out: Result) -> Buffer:
    return views.convert(x, out.dtype)


@lowers(aten.copy.default)
def copy(target: Buffer, source: Buffer, *, out: Result) -> Buffer:
    return target if source is target else views.convert(views.expand(source, out.shape), out.dtype)


@lowers(aten.view.default, aten.unsqueeze, prims.squeeze)
def reshape(x: Buffer, _how: Any, *, out: Result) -> Buffer:
    return views.reshape(x, out.shape)


@lowers(aten.squeeze.dim, aten.squeeze.dims)
def squeeze(x: Buffer, dims: int | Sequence[int], *, out: Result) -> Buffer:
    """Fail the run if the data makes a named axis 1 long: eager would drop that axis, and tracing has kept it."""
    named = [dims] if isinstance(dims, int) else dims
    sizes = [x.shape[dim] for dim in named] if x.rank else []
    for size in filter(depends_on_data, sizes):
        problem = "the data selects just one element, whose axis must stay; name the axes to drop"
        require(ordered(size, 0) | ordered(2, size), problem)
    return views.reshape(x, out.shape)


@lowers(aten.expand)
def expand(x: Buffer, _size: Any, _implicit: bool, *, out: Result) -> Buffer:
    return views.expand(x, out.shape)


@lowers(prims.broadcast_in_dim)
def broadcast_in_dim(x: Buffer, shape: Sequence[Index], axes: Sequence[int]) -> Buffer:
    return compute(shape, lambda *index: views.broadcast(x, [index[axis] for axis in axes]))


@lowers(aten.permute, prims.transpose)
def permute(x: Buffer, dims: Sequence[int]) -> Buffer:
    return views.permute(x, dims)


def _from_start(position: Index, size: Index) -> Index:
    """Return a position counted from the start of an axis, where a negative one counts from its end."""
    if at_most(0, position):
        return position
    if at_most(position, -1):
        return position + size
    is_negative = minimum(maximum(-position, 0), 1)
    return position + is_negative * size


def _slice_bound(position: Index | None, default: Index, size: Index) -> Index:
    """Return the start or the end of a slice, clamped to the axis as Python does."""
    return default if position is None else minimum(maximum(_from_start(position, size), 0), size)


def _slice_length(first: Index, end: Index, step: Index) -> Index:
    return maximum(ceil_divide(end - first, step), 0)


@lowers(aten.slice.Tensor)
def slice_(x: Buffer, dim: int, start: Index | None, end: Index | None, step: Index, *, out: Result | None) -> Buffer:
    axis = axis_of(x, dim)
    size = x.shape[axis]
    first = _slice_bound(start, 0, size)
    if out is None:
        shape = with_item(x.shape, axis, as_size(_slice_length(first, _slice_bound(end, size, size), step)))
    else:
        shape = out.shape
        if depends_on_data(start, end, size):
            require_equal(_slice_length(first, _slice_bound(end, size, size), step), shape[axis])
    return compute(shape, lambda *index: x[with_item(index, axis, first + index[axis] * step)])


def _selected_position(position: Index | Value, size: Index) -> Index:
    """Return a position counted from the start, checked at run time if the data decides it or the size."""
    if isinstance(position, Value) or depends_on_data(position, size):
        return checked(constant(position, torch.int64), size, wraps=True)
    return _from_start(position, size)


@lowers(aten.select.int)
def select(x: Buffer, dim: int, position: Index | Value, *, out: Result) -> Buffer:
    axis = axis_of(x, dim)
    selected = _selected_position(position, x.shape[axis])
    return compute(out.shape, lambda *index: x[(*index[:axis], selected, *index[axis:])])


@lowers(aten.split_with_sizes.default)
def split(x: Buffer, sizes: Sequence[Index], dim: int) -> list[Buffer]:
    axis = axis_of(x, dim)
    require_equal(total(sizes), x.shape[axis])
    parts = []
    start: Index = 0
    for size in sizes:
        parts.append(slice_(x, axis, start, start + size, 1, out=Result(with_item(x.shape, axis, size), x.dtype)))
        start += size
    return parts


@lowers(aten.slice_scatter)
def slice_scatter(x: Buffer, source: Buffer, dim: int, start: Index | None, end: Index | None, step: Index) -> Buffer:
    axis = axis_of(x, dim)
    first = _slice_bound(start, 0, x.shape[axis])
    stop = _slice_bound(end, x.shape[axis], x.shape[axis])
    length = _slice_length(first, stop, step)
    is_broadcast = source.rank != x.rank or source.shape[axis] == 1
    if not is_broadcast:
        require_equal(source.shape[axis], length)
        length = source.shape[axis]

    def element(*index: Index) -> Value:
        offset = index[axis] - first
        is_in_slice = inside([offset // step], [ceil_divide(stop - first, step)]) & ordered(offset % step, 0)
        new_value = views.broadcast(source, with_item(index, axis, offset // step)).to(x.dtype)
        return branch(is_in_slice, new_value, x[index])

    def place(index: Sequence[Index]) -> tuple[Index, ...]:
        return with_item(index, axis, first + index[axis] * step)

    values = views.convert(views.expand(source, with_item(x.shape, axis, length)), x.dtype)
    return compute(x.shape, element, patch=Patch(base=x, values=values, place=place))


@lowers(aten.select_scatter)
def select_scatter(x: Buffer, source: Buffer, dim: int, position: Index | Value) -> Buffer:
    axis = axis_of(x, dim)
    selected = _selected_position(position, x.shape[axis])

    def element(*index: Index) -> Value:
        is_selected = same(selected, index[axis])
        return branch(is_selected, views.broadcast(source, without_item(index, axis)).to(x.dtype), x[index])

    def place(index: Sequence[Index]) -> tuple[Index, ...]:
        return *index[:axis], selected, *index[axis:]

    values = views.convert(views.expand(source, without_item(x.shape, axis)), x.dtype)
    return compute(x.shape, element, patch=Patch(base=x, values=values, place=place))


@lowers(aten.cat.default, prims.cat)
def cat(tensors: Sequence[Buffer], dim: int, *, out: Result) -> Buffer:
    axis = dim % len(out.shape)
    parts = [x for x in tensors if x.count != 0]
    if not parts:
        return views.filled(out.shape, 0, out.dtype)
    starts: list[Index] = [0, *itertools.accumulate(x.shape[axis] for x in parts)]

    def bisect(low: int, high: int, index: Sequence[Index]) -> Value:
        """Return the element at `index`, which lies in one of `parts[low:high]`."""
        if high - low == 1:
            return parts[low][with_item(index, axis, index[axis] - starts[low])].to(out.dtype)
        middle = (low + high) // 2
        return branch(ordered(starts[middle], index[axis]), bisect(middle, high, index), bisect(low, middle, index))

    return compute(out.shape, lambda *index: bisect(0, len(parts), index))


@lowers(aten.repeat)
def repeat(x: Buffer, _repeats: Any, *, out: Result) -> Buffer:
    new_axes = len(out.shape) - x.rank
    return compute(out.shape, lambda *index: x[[i % size for i, size in zip(index[new_axes:], x.shape, strict=True)]])


@lowers(aten.flip, prims.rev)
def flip(x: Buffer, dims: Sequence[int]) -> Buffer:
    flipped = {axis_of(x, dim) for dim in dims}

    def element(*index: Index) -> Value:
        return x[[x.shape[axis] - 1 - i if axis in flipped else i for axis, i in enumerate(index)]]

    return compute(x.shape, element)


@lowers(aten.diagonal.default)
def diagonal(x: Buffer, offset: int, dim1: int, dim2: int, *, out: Result) -> Buffer:
    starts = {axis_of(x, dim1): max(-offset, 0), axis_of(x, dim2): max(offset, 0)}

    def element(*index: Index) -> Value:
        other_positions = iter(index)
        return x[[index[-1] + starts[axis] if axis in starts else next(other_positions) for axis in range(x.rank)]]

    return compute(out.shape, element)


@lowers(aten.diagonal_scatter)
def diagonal_scatter(x: Buffer, source: Buffer, offset: int, dim1: int, dim2: int) -> Buffer:
    row, column = axis_of(x, dim1), axis_of(x, dim2)

    def element(*index: Index) -> Value:
        other_positions = [i for axis, i in enumerate(index) if axis not in (row, column)]
        new_value = source[(*other_positions, index[row] - max(-offset, 0))].to(x.dtype)
        return branch(same(index[row] + offset, index[column]), new_value, x[index])

    return compute(x.shape, element)


@lowers(aten.unfold.default)
def unfold(x: Buffer, dim: int, _size: Index, step: Index, *, out: Result) -> Buffer:
    if x.rank == 0:
        return views.expand(x, out.shape)
    axis = axis_of(x, dim)
    return compute(out.shape, lambda *index: x[with_item(index[:-1], axis, index[axis] * step + index[-1])])


def _has_no_gaps(traced: torch.Tensor, order: Sequence[int]) -> bool:
    """Return whether a tensor fills its storage from the start, with its axes in this order, the slowest first."""
    dense_stride = 1
    for axis in reversed(order):
        size = example_size(traced.shape[axis])
        if size != 1 and example_size(traced.stride(axis)) != dense_stride:
            return False
        dense_stride *= size
    return example_size(traced.storage_offset()) == 0


@lowers(aten.as_strided.default)
def as_strided(
    x: Buffer, shape: Sequence[Index], strides: Sequence[Index], offset: Index | None, *, out: Result
) -> Buffer:
    """The strides refer to eager's memory, so `x` is first put in the order that it has there."""

    def address(index: Sequence[Index]) -> Index:
        return total([offset or 0, *(i * step for i, step in zip(index, strides, strict=True))])

    traced = out.first_argument
    order = sorted(range(x.rank), key=lambda axis: -example_size(traced.stride(axis)))
    stays_within = 0 in shape or at_most(address([size - 1 for size in shape]), x.count - 1)
    if depends_on_data(*x.shape) or not (stays_within and _has_no_gaps(traced, order)):
        raise Unsupported("it reads memory that its input does not cover")
    memory = views.reshape(views.permute(x, order), (x.count,))
    return compute(shape, lambda *index: memory[address(index)])


def _padding_before(x: Buffer, padding: Sequence[Index]) -> list[Index]:
    """Return the padding at the start of each axis. torch lists pairs of before and after, from the last axis back."""
    unpadded_axes = x.rank - len(padding) // 2
    return [*(0,) * unpadded_axes, *reversed(padding[::2])]


@lowers(aten.constant_pad_nd)
def constant_pad(x: Buffer, padding: Sequence[Index], value: Operand, *, out: Result) -> Buffer:
    return views.pad(x, _padding_before(x, padding), out.shape, value)


@lowers(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
def replication_pad(x: Buffer, padding: Sequence[Index], *, out: Result) -> Buffer:
    def clamped(position: Index, before: Index, size: Index) -> Index:
        return minimum(maximum(position - before, 0), size - 1)

    return compute(out.shape, lambda *index: x[list(map(clamped, index, _padding_before(x, padding), x.shape))])


@lowers(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def reflection_pad(x: Buffer, padding: Sequence[Index], *, out: Result) -> Buffer:
    def reflected(position: Index, before: Index, size: Index) -> Index:
        distance = maximum(position - before, before - position)
        return minimum(distance, 2 * (size - 1) - distance)

    return compute(out.shape, lambda *index: x[list(map(reflected, index, _padding_before(x, padding), x.shape))])
