"""Rearrange tensors. All of it is index arithmetic, which fusion folds into the steps that read the result."""

from collections.abc import Sequence
from itertools import zip_longest

import torch

from opcarve.native.ir.buffers import Buffer, Shape
from opcarve.native.ir.building import Unsupported, compute, folded
from opcarve.native.ir.data_sizes import require_equal
from opcarve.native.ir.index import Index, depends_on_data, example, product
from opcarve.native.ir.offsets import flatten, unflatten
from opcarve.native.ir.values import Operand, Value, branch, constant, inside, is_constant


def axis_of(x: Buffer, dim: int) -> int:
    """Return the axis that a `dim` argument names. torch lets a scalar have dim 0 or -1."""
    return dim % max(x.rank, 1)


def with_item(items: Sequence[Index], axis: int, item: Index) -> tuple[Index, ...]:
    """Return an index or a shape with one axis's item replaced."""
    return *items[:axis], item, *items[axis + 1 :]


def without_item(items: Sequence[Index], axis: int) -> tuple[Index, ...]:
    """Return an index or a shape with one axis left out."""
    return *items[:axis], *items[axis + 1 :]


def broadcast(x: Buffer, index: Sequence[Index]) -> Value:
    """Return the element of `x` that broadcasting pairs with `index`."""
    trailing = index[len(index) - x.rank :]
    return x[[0 if size == 1 else position for position, size in zip(trailing, x.shape, strict=True)]]


def expand(x: Buffer, shape: Sequence[Index]) -> Buffer:
    return compute(shape, lambda *index: broadcast(x, index))


def convert(x: Buffer, dtype: torch.dtype) -> Buffer:
    return x if x.dtype == dtype else compute(x.shape, lambda *index: x[index].to(dtype))


def filled(shape: Sequence[Index], value: Operand, dtype: torch.dtype) -> Buffer:
    return compute(shape, lambda *_: constant(value, dtype))


def permute(x: Buffer, dims: Sequence[int]) -> Buffer:
    order = [axis_of(x, dim) for dim in dims]
    known = None if x.known is None else x.known.permute(order)
    shape = [x.shape[axis] for axis in order]
    return compute(shape, lambda *index: x[[index[order.index(axis)] for axis in range(x.rank)]], known=known)


def move_axis(x: Buffer, source: int, destination: int) -> Buffer:
    order = list(range(x.rank))
    order.insert(axis_of(x, destination), order.pop(source))
    return permute(x, order)


def _require_agreement(a: Index, b: Index, problem: str) -> None:
    """Check two formulas for one size: at run time if the data decides them, and otherwise on the examples."""
    if depends_on_data(a, b):
        require_equal(a, b)
    elif example(a) != example(b):
        raise Unsupported(problem)


def _index_before_reshape(index: Sequence[Index], shape: Sequence[Index], old_shape: Shape) -> list[Index]:
    """Return the index in `old_shape` of the element that has `index` in `shape`.

    Axes are matched in the smallest groups of equal size, which keeps the arithmetic of each group apart.
    """
    old_index: list[Index] = []
    start = 0
    for end in range(1, len(shape) + 1):
        group_size = product(shape[start:end])
        for old_end in range(len(old_index) + 1, len(old_shape) + 1):
            old_group = old_shape[len(old_index) : old_end]
            if product(old_group) == group_size:
                old_index += unflatten(flatten(index[start:end], shape[start:end]), old_group)
                start = end
                break
    return [*old_index, *unflatten(flatten(index[start:], shape[start:]), old_shape[len(old_index) :])]


def reshape(x: Buffer, shape: Sequence[Index]) -> Buffer:
    _require_agreement(x.count, product(shape), "its sizes do not agree")
    known = None
    if x.known is not None and not depends_on_data(*shape):
        known = folded(torch.reshape, x.known, [example(size) for size in shape])
    return compute(shape, lambda *index: x[_index_before_reshape(index, shape, x.shape)], known=known)


def flattened(x: Buffer) -> Buffer:
    return reshape(x, (x.count,))


def with_traced_shape(x: Buffer, shape: Sequence[Index]) -> Buffer:
    """Return `x` under the shape that torch traced, which may have other formulas for the same dynamic sizes."""
    for size, traced_size in zip_longest(x.shape, shape, fillvalue=-1):
        _require_agreement(size, traced_size, "its sizes do not agree with those that torch traced")
    return compute(shape, lambda *index: x[index])


def at_least_1d(x: Buffer) -> Buffer:
    return x if x.rank else reshape(x, (1,))


def pad(x: Buffer, before: Sequence[Index], shape: Sequence[Index], value: Operand = 0) -> Buffer:
    """Set `x` into a tensor of `shape`, `before` elements from the start of each axis. What falls outside is cut."""
    filler = constant(value, x.dtype)

    def element(*index: Index) -> Value:
        source = [position - offset for position, offset in zip(index, before, strict=True)]
        return branch(inside(source, x.shape), x[source], filler)

    return compute(shape, element, zero_padding=(x, tuple(before)) if is_constant(filler, 0) else None)
