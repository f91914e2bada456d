"""Lowerings of reads at positions that come from data. Every position is checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer, Shape
from opcarve.native.ir.building import Unsupported, compute, result_of
from opcarve.native.ir.data_sizes import checked, require_equal
from opcarve.native.ir.index import Index
from opcarve.native.ir.steps import Embedding
from opcarve.native.ir.values import count, equal
from opcarve.native.ir.views import at_least_1d, axis_of, with_item
from opcarve.native.lowering.masks import true_coordinates
from opcarve.native.lowering.registry import Result, aten, lowers


@lowers(aten.embedding)
def embedding(table: Buffer, ids: Buffer, _padding: int, _by_frequency: bool, _sparse: bool) -> Buffer:
    return result_of(Embedding(table, ids))


@lowers(aten.index_select.default)
def index_select(x: Buffer, dim: int, indices: Buffer, *, out: Result) -> Buffer:
    axis = axis_of(x, dim)
    x, indices = at_least_1d(x), at_least_1d(indices)
    shape = with_item(x.shape, axis, indices.count)
    result = compute(shape, lambda *index: x[with_item(index, axis, checked(indices[index[axis]], x.shape[axis]))])
    return views.reshape(result, out.shape)


@lowers(aten.gather.default)
def gather(x: Buffer, dim: int, indices: Buffer, _sparse_grad: bool, *, out: Result) -> Buffer:
    if indices.count == 0:
        return views.filled(out.shape, 0, out.dtype)
    axis = axis_of(x, dim)
    x, indices = at_least_1d(x), at_least_1d(indices)
    result = compute(indices.shape, lambda *index: x[with_item(index, axis, checked(indices[index], x.shape[axis]))])
    return views.reshape(result, out.shape)


@lowers(aten.take.default)
def take(x: Buffer, indices: Buffer, *, out: Result) -> Buffer:
    if x.count == 0 and indices.count == 0:
        return views.filled(out.shape, 0, out.dtype)
    flat = views.flattened(x)
    return compute(out.shape, lambda *index: flat[checked(indices[index], x.count, wraps=True)])


@dataclass(frozen=True)
class Selection:
    """The elements that NumPy's advanced indexing, `x[indices]`, selects."""

    shape: tuple[Index, ...]
    source: Callable[[Sequence[Index]], list[Index]]
    """Maps an index of the selection to that element's index in `x`."""


def is_mask(index: Buffer | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _without_masks(x: Buffer, indices: Sequence[Buffer | None]) -> list[Buffer | None]:
    """Replace each mask by its true elements' positions on every axis that it covers."""
    by_axis: list[Buffer | None] = []
    for index in indices:
        if index is None or not is_mask(index):
            by_axis.append(index)
            continue
        if index.rank == 0:
            raise Unsupported("a mask that has no axes is not supported")
        for mask_size, size in zip(index.shape, x.shape[len(by_axis) :], strict=False):
            require_equal(mask_size, size)
        by_axis += true_coordinates(index)
    return by_axis


def require_broadcast(shape: Sequence[Index], target: Sequence[Index]) -> None:
    """Fail the run unless the sizes from data match the target's. Eager would also stretch one that happens to be 1."""
    for size, target_size in zip(reversed(shape), reversed(target), strict=False):
        if size != 1:
            require_equal(size, target_size)


def _broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    """Return the shape to which some shapes broadcast, and check that they do."""
    rank = max(map(len, shapes))
    aligned = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    result = tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*aligned, strict=True))
    for shape in shapes:
        require_broadcast(shape, result)
    return result


def advanced_index(x: Buffer, indices: Sequence[Buffer | None]) -> Selection:
    """Return what `x[indices]` selects, where None stands for a whole axis."""
    indexed = {axis: index for axis, index in enumerate(_without_masks(x, indices)) if index is not None}
    block = _broadcast_shape([index.shape for index in indexed.values()])
    # The indices' axes take the place of the indexed ones if those are neighbours, and otherwise go first.
    are_neighbours = max(indexed) - min(indexed) < len(indexed)
    start = min(indexed) if are_neighbours else 0
    end = start + len(block)
    other_sizes = [size for axis, size in enumerate(x.shape) if axis not in indexed]

    def source(position: Sequence[Index]) -> list[Index]:
        in_block = position[start:end]
        others = iter((*position[:start], *position[end:]))
        return [
            checked(views.broadcast(indexed[axis], in_block), size, wraps=True) if axis in indexed else next(others)
            for axis, size in enumerate(x.shape)
        ]

    return Selection((*other_sizes[:start], *block, *other_sizes[start:]), source)


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Buffer, indices: Sequence[Buffer | None]) -> Buffer:
    selection = advanced_index(x, indices)
    result = compute(selection.shape, lambda *position: x[selection.source(position)])
    first, *others = indices
    is_stack_of_weights = x.rank == 3 and x.known is not None
    if is_stack_of_weights and first and first.rank == 1 and not is_mask(first) and not any(others):
        # A product with the result, as in a mixture of experts, can then read the matrices where they are.
        result.gathered_from = x, compute(first.shape, lambda i: count(checked(first[i], x.shape[0], wraps=True)))
    return result


@lowers(aten.one_hot.default)
def one_hot(labels: Buffer, _classes: Index, *, out: Result) -> Buffer:
    """This is lowered, as torch's decomposition gives a row of zeros for a label that eager refuses."""
    valid_labels = compute(labels.shape, lambda *index: count(checked(labels[index], out.shape[-1])))
    return compute(out.shape, lambda *index: equal(valid_labels[index[:-1]], count(index[-1])).to(out.dtype))


@lowers(aten.masked_select.default)
def masked_select(x: Buffer, mask: Buffer) -> Buffer:
    shape = _broadcast_shape([x.shape, mask.shape]) or (1,)
    # The mask itself is used where it can be, so that other calls with the same mask share its positions.
    whole_mask = mask if mask.shape == shape else views.expand(mask, shape)
    return index(views.expand(x, shape), [whole_mask])
