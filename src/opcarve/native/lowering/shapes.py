"""Operators that rearrange, cut, join or pad."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from opcarve.common.torch_private.symbolic_sizes import example_size
from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer, Patch
from opcarve.native.ir.building import Unsupported, compute, origin
from opcarve.native.ir.data_sizes import as_size, require, require_equal
from opcarve.native.ir.index import Index, at_most, ceil_divide, depends_on_data, maximum, minimum, product, total
from opcarve.native.ir.values import Operand, Value, branch, constant, inside, lookup, ordered
from opcarve.native.ir.views import axis_of, with_item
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
def copy(_target: Buffer, source: Buffer, *, out: Result) -> Buffer:
    return views.convert(views.expand(source, out.shape), out.dtype)


@lowers(aten.view.default, aten.unsqueeze, prims.squeeze)
def reshape(x: Buffer, _how: Any, *, out: Result) -> Buffer:
    return views.reshape(x, out.shape)


@lowers(aten.squeeze.dim, aten.squeeze.dims)
def squeeze(x: Buffer, dims: int | Sequence[int], *, out: Result) -> Buffer:
    """Tracing keeps an axis whose size depends on the data, and eager drops it when that size is 1."""
    for dim in ([dims] if isinstance(dims, int) else dims) if x.rank else ():
        if depends_on_data(size := x.shape[dim]):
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
    if at_most(0, position):
        return position
    if at_most(position, -1):
        return position + size
    is_negative = minimum(maximum(-position, 0), 1)
    return position + is_negative * size


def _bound(position: Index | None, default: Index, size: Index) -> Index:
    return default if position is None else minimum(maximum(_from_start(position, size), 0), size)


@lowers(aten.slice.Tensor)
def slice_(x: Buffer, dim: int, start: Index | None, end: Index | None, step: Index, *, out: Result | None) -> Buffer:
    axis = axis_of(x, dim)
    first = _bound(start, 0, x.shape[axis])
    if out and not depends_on_data(start, end, x.shape[axis]):
        shape = out.shape
    else:
        length = maximum(ceil_divide(_bound(end, x.shape[axis], x.shape[axis]) - first, step), 0)
        if out:
            require_equal(length, out.shape[axis])
        shape = out.shape if out else with_item(x.shape, axis, as_size(length))
    return compute(shape, lambda *index: x[with_item(index, axis, first + index[axis] * step)])


def _position(position: Index | Value, size: Index) -> Index:
    if isinstance(position, Value) or depends_on_data(position, size):
        return lookup(constant(position, torch.int64), size, True, origin())
    return _from_start(position, size)


@lowers(aten.select.int)
def select(x: Buffer, dim: int, position: Index | Value, *, out: Result) -> Buffer:
    axis = axis_of(x, dim)
    return compute(out.shape, lambda *index: x[(*index[:axis], _position(position, x.shape[axis]), *index[axis:])])


@lowers(aten.split_with_sizes.default)
def split(x: Buffer, sizes: Sequence[Index], dim: int) -> list[Buffer]:
    axis = axis_of(x, dim)
    results = [Result(with_item(x.shape, axis, size), x.dtype) for size in sizes]
    require_equal(total(sizes), x.shape[axis])
    ends = [0, *itertools.accumulate(sizes)]
    return [slice_(x, axis, ends[place], ends[place + 1], 1, out=out) for place, out in enumerate(results)]


@lowers(aten.slice_scatter)
def slice_scatter(x: Buffer, source: Buffer, dim: int, start: Index | None, end: Index | None, step: Index) -> Buffer:
    axis = axis_of(x, dim)
    first, last = _bound(start, 0, x.shape[axis]), _bound(end, x.shape[axis], x.shape[axis])
    if source.rank == x.rank and source.shape[axis] != 1:
        require_equal(source.shape[axis], maximum(ceil_divide(last - first, step), 0))

    def element(*index: Index) -> Value:
        offset = index[axis] - first
        chosen = inside([offset // step], [ceil_divide(last - first, step)]) & ordered(offset % step, 0)
        return branch(chosen, views.broadcast(source, with_item(index, axis, offset // step)).to(x.dtype), x[index])

    def place(index: Sequence[Index]) -> tuple[Index, ...]:
        return with_item(index, axis, first + index[axis] * step)

    is_broadcast = source.rank != x.rank or source.shape[axis] == 1
    length = maximum(ceil_divide(last - first, step), 0) if is_broadcast else source.shape[axis]
    values = views.convert(views.expand(source, with_item(x.shape, axis, length)), x.dtype)
    return compute(x.shape, element, patch=Patch(base=x, values=values, place=place))


@lowers(aten.select_scatter)
def select_scatter(x: Buffer, source: Buffer, dim: int, position: Index | Value) -> Buffer:
    axis = axis_of(x, dim)
    at = _position(position, x.shape[axis])

    def element(*index: Index) -> Value:
        chosen = inside([index[axis] - at], [1])
        return branch(chosen, views.broadcast(source, (*index[:axis], *index[axis + 1 :])).to(x.dtype), x[index])

    def place(index: Sequence[Index]) -> tuple[Index, ...]:
        return *index[:axis], at, *index[axis:]

    values = views.convert(views.expand(source, (*x.shape[:axis], *x.shape[axis + 1 :])), x.dtype)
    return compute(x.shape, element, patch=Patch(base=x, values=values, place=place))


@lowers(aten.cat.default, prims.cat)
def cat(tensors: Sequence[Buffer], dim: int, *, out: Result) -> Buffer:
    axis = dim % len(out.shape)
    parts = [x for x in tensors if x.count != 0] or list(tensors[:1])
    if parts[0].count == 0:
        return views.filled(out.shape, 0, out.dtype)
    starts: list[Index] = [0, *itertools.accumulate(x.shape[axis] for x in parts)]

    def among(low: int, high: int, index: Sequence[Index]) -> Value:
        if high - low == 1:
            return parts[low][with_item(index, axis, index[axis] - starts[low])].to(out.dtype)
        middle = (low + high) // 2
        return branch(ordered(starts[middle], index[axis]), among(middle, high, index), among(low, middle, index))

    return compute(out.shape, lambda *index: among(0, len(parts), index))


@lowers(aten.repeat)
def repeat(x: Buffer, _repeats: Any, *, out: Result) -> Buffer:
    extra = len(out.shape) - x.rank
    return compute(out.shape, lambda *index: x[[i % size for i, size in zip(index[extra:], x.shape, strict=True)]])


@lowers(aten.flip, prims.rev)
def flip(x: Buffer, dims: Sequence[int]) -> Buffer:
    axes = {axis_of(x, dim) for dim in dims}
    return compute(x.shape, lambda *index: x[[x.shape[a] - 1 - i if a in axes else i for a, i in enumerate(index)]])


@lowers(aten.diagonal.default)
def diagonal(x: Buffer, offset: int, dim1: int, dim2: int, *, out: Result) -> Buffer:
    starts = {axis_of(x, dim1): max(-offset, 0), axis_of(x, dim2): max(offset, 0)}

    def element(*index: Index) -> Value:
        others = iter(index)
        return x[[index[-1] + starts[axis] if axis in starts else next(others) for axis in range(x.rank)]]

    return compute(out.shape, element)


@lowers(aten.diagonal_scatter)
def diagonal_scatter(x: Buffer, source: Buffer, offset: int, dim1: int, dim2: int) -> Buffer:
    row, column = axis_of(x, dim1), axis_of(x, dim2)

    def element(*index: Index) -> Value:
        others = [i for axis, i in enumerate(index) if axis not in (row, column)]
        along = source[(*others, index[row] - max(-offset, 0))].to(x.dtype)
        return branch(inside([index[column] - index[row] - offset], [1]), along, x[index])

    return compute(x.shape, element)


@lowers(aten.unfold.default)
def unfold(x: Buffer, dim: int, _size: Index, step: Index, *, out: Result) -> Buffer:
    if x.rank == 0:
        return views.expand(x, out.shape)
    axis = axis_of(x, dim)
    return compute(out.shape, lambda *index: x[with_item(index[:-1], axis, index[axis] * step + index[-1])])


@lowers(aten.as_strided.default)
def as_strided(
    x: Buffer, shape: Sequence[Index], strides: Sequence[Index], offset: Index | None, *, out: Result
) -> Buffer:
    traced = out.source
    order = sorted(range(x.rank), key=lambda axis: -example_size(traced.stride(axis)))
    sizes = [example_size(traced.shape[axis]) for axis in order]
    dense = all(
        n == 1 or example_size(traced.stride(a)) == product(sizes[i + 1 :])
        for i, (a, n) in enumerate(zip(order, sizes, strict=True))
    )
    last = total([offset or 0, *((size - 1) * step for size, step in zip(shape, strides, strict=True))])
    if (
        not dense
        or depends_on_data(*x.shape)
        or example_size(traced.storage_offset())
        or not (0 in shape or at_most(last, x.count - 1))
    ):
        raise Unsupported("it reads memory that its input does not cover")
    flat = views.reshape(views.permute(x, order), (x.count,))
    return compute(
        shape, lambda *index: flat[total([offset or 0, *(i * step for i, step in zip(index, strides, strict=True))])]
    )


def _before(x: Buffer, padding: Sequence[Index]) -> list[Index]:
    """torch lists padding from the last axis back, as pairs of before and after."""
    return [*(0,) * (x.rank - len(padding) // 2), *reversed(padding[::2])]


@lowers(aten.constant_pad_nd)
def constant_pad(x: Buffer, padding: Sequence[Index], value: Operand, *, out: Result) -> Buffer:
    return views.pad(x, _before(x, padding), out.shape, value)


@lowers(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
def replication_pad(x: Buffer, padding: Sequence[Index], *, out: Result) -> Buffer:
    axes = list(zip(_before(x, padding), x.shape, strict=True))
    return compute(
        out.shape, lambda *index: x[[minimum(maximum(i - a, 0), n - 1) for i, (a, n) in zip(index, axes, strict=True)]]
    )


@lowers(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def reflection_pad(x: Buffer, padding: Sequence[Index], *, out: Result) -> Buffer:
    def reflected(position: Index, before: Index, size: Index) -> Index:
        distance = maximum(position - before, before - position)
        return minimum(distance, 2 * (size - 1) - distance)

    return compute(out.shape, lambda *index: x[list(map(reflected, index, _before(x, padding), x.shape))])
