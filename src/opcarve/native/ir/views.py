"""Tensors seen in another arrangement. All of it is index arithmetic, which fusion folds into the readers."""

from collections.abc import Sequence
from itertools import zip_longest

import torch

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import Unsupported, compute
from opcarve.native.ir.data_sizes import require_equal
from opcarve.native.ir.index import Index, depends_on_data, example, flatten, product, unflatten
from opcarve.native.ir.values import Operand, Value, branch, constant, inside, is_constant


def axis_of(x: Buffer, dim: int) -> int:
    return dim % max(x.rank, 1)


def with_item(items: Sequence[Index], axis: int, item: Index) -> tuple[Index, ...]:
    return *items[:axis], item, *items[axis + 1 :]


def broadcast(x: Buffer, index: Sequence[Index]) -> Value:
    """The element of `x` that broadcasting pairs with `index`."""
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
    if depends_on_data(a, b):
        require_equal(a, b)
    elif example(a) != example(b):
        raise Unsupported(problem)


def reshape(x: Buffer, shape: Sequence[Index]) -> Buffer:
    def element(*index: Index) -> Value:
        # Axes are matched in the smallest groups of equal size, which keeps the arithmetic of each group apart.
        source: list[Index] = []
        start = 0
        for end in range(1, len(shape) + 1):
            size = product(shape[start:end])
            for stop in range(len(source) + 1, x.rank + 1):
                if product(group := x.shape[len(source) : stop]) == size:
                    source += unflatten(flatten(index[start:end], shape[start:end]), group)
                    start = end
                    break
        return x[(*source, *unflatten(flatten(index[start:], shape[start:]), x.shape[len(source) :]))]

    _require_agreement(x.count, product(shape), "its sizes do not agree")
    known = None if x.known is None or depends_on_data(*shape) else x.known.reshape([example(size) for size in shape])
    return compute(shape, element, known=known)


def with_traced_shape(x: Buffer, shape: Sequence[Index]) -> Buffer:
    """`x` under a shape whose dynamic sizes are written another way."""
    for own, given in zip_longest(x.shape, shape, fillvalue=-1):
        _require_agreement(own, given, "its sizes do not agree with those that torch traced")
    return compute(shape, lambda *index: x[index])


def at_least_1d(x: Buffer) -> Buffer:
    return x if x.rank else reshape(x, (1,))


def pad(x: Buffer, before: Sequence[Index], shape: Sequence[Index], value: Operand = 0) -> Buffer:
    """`x` set into a tensor of `shape`, `before` elements from the start of each axis. What falls outside is cut."""
    filler = constant(value, x.dtype)

    def element(*index: Index) -> Value:
        source = [position - offset for position, offset in zip(index, before, strict=True)]
        return branch(inside(source, x.shape), x[source], filler)

    return compute(shape, element, zero_padding=(x, tuple(before)) if is_constant(filler, 0) else None)
