"""Reads and writes at positions that come from data. Every position is checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch

from opcarve.native.ir import dtypes, views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import Unsupported, compute, origin, pinned_copy, result_of, update
from opcarve.native.ir.data_sizes import require_equal
from opcarve.native.ir.index import Index, flatten, product, unflatten
from opcarve.native.ir.steps import Embedding
from opcarve.native.ir.values import Operand, Value, apply, branch, constant, count, equal, identity, lookup, where
from opcarve.native.ir.views import at_least_1d, axis_of, with_item
from opcarve.native.lowering.arithmetic import floor_divide
from opcarve.native.lowering.masks import true_coordinates
from opcarve.native.lowering.reductions import scan
from opcarve.native.lowering.registry import Result, aten, lowers


def checked(position: Value, size: Index, *, wraps: bool = False) -> Index:
    return lookup(position, size, wraps, origin())


@lowers(aten.embedding)
def embedding(table: Buffer, ids: Buffer, _padding: int, _by_frequency: bool, _sparse: bool) -> Buffer:
    return result_of(Embedding(table, ids))


@lowers(aten.index_select.default)
def index_select(x: Buffer, dim: int, chosen: Buffer, *, out: Result) -> Buffer:
    x, chosen, axis = at_least_1d(x), at_least_1d(chosen), axis_of(x, dim)
    shape = with_item(x.shape, axis, chosen.count)
    result = compute(shape, lambda *index: x[with_item(index, axis, checked(chosen[index[axis]], x.shape[axis]))])
    return views.reshape(result, out.shape)


@lowers(aten.gather.default)
def gather(x: Buffer, dim: int, chosen: Buffer, _sparse_grad: bool, *, out: Result) -> Buffer:
    if chosen.count == 0:
        return views.filled(out.shape, 0, out.dtype)
    x, chosen, axis = at_least_1d(x), at_least_1d(chosen), axis_of(x, dim)
    result = compute(chosen.shape, lambda *index: x[with_item(index, axis, checked(chosen[index], x.shape[axis]))])
    return views.reshape(result, out.shape)


@lowers(aten.take.default)
def take(x: Buffer, chosen: Buffer, *, out: Result) -> Buffer:
    if x.count == 0 and chosen.count == 0:
        return views.filled(out.shape, 0, out.dtype)
    flat = views.reshape(x, (x.count,))
    return compute(out.shape, lambda *index: flat[checked(chosen[index], x.count, wraps=True)])


@dataclass(frozen=True)
class _Selection:
    """NumPy's advanced indexing: the shape of `x[indices]`, and where each of its elements lies in `x`."""

    shape: tuple[Index, ...]
    source: Callable[[Sequence[Index]], list[Index]]


def _is_mask(indices: Buffer | None) -> bool:
    return indices is not None and indices.dtype in (torch.bool, torch.uint8)


def _without_masks(x: Buffer, indices: Sequence[Buffer | None]) -> list[Buffer | None]:
    """A mask stands for its true elements' positions on each of the axes that it covers."""
    plain: list[Buffer | None] = []
    for each in indices:
        if each is None or not _is_mask(each):
            plain.append(each)
            continue
        if each.rank == 0:
            raise Unsupported("a mask that has no axes is not supported")
        for own, covered in zip(each.shape, x.shape[len(plain) :], strict=False):
            require_equal(own, covered)
        plain += true_coordinates(each)
    return plain


def _require_broadcast(shape: Sequence[Index], whole: Sequence[Index]) -> None:
    """Eager also stretches a size from data that happens to be 1. Here that fails the run."""
    for own, size in zip(reversed(shape), reversed(whole), strict=False):
        if own != 1:
            require_equal(own, size)


def _select(x: Buffer, indices: Sequence[Buffer | None]) -> _Selection:
    chosen = {axis: each for axis, each in enumerate(_without_masks(x, indices)) if each is not None}
    rank = max(each.rank for each in chosen.values())
    aligned = [(1,) * (rank - each.rank) + each.shape for each in chosen.values()]
    block = [next((size for size in sizes if size != 1), 1) for sizes in zip(*aligned, strict=True)]
    for shape in aligned:
        _require_broadcast(shape, block)
    start = min(chosen) if max(chosen) - min(chosen) < len(chosen) else 0
    rest = [size for axis, size in enumerate(x.shape) if axis not in chosen]

    def source(index: Sequence[Index]) -> list[Index]:
        inner, others = index[start : start + rank], iter((*index[:start], *index[start + rank :]))
        return [
            checked(views.broadcast(chosen[axis], inner), size, wraps=True) if axis in chosen else next(others)
            for axis, size in enumerate(x.shape)
        ]

    return _Selection((*rest[:start], *block, *rest[start:]), source)


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Buffer, indices: Sequence[Buffer | None]) -> Buffer:
    selection = _select(x, indices)
    result = compute(selection.shape, lambda *position: x[selection.source(position)])
    first, *others = indices
    if x.rank == 3 and x.known is not None and first and first.rank == 1 and not _is_mask(first) and not any(others):
        result.gathered_from = x, compute(first.shape, lambda i: count(checked(first[i], x.shape[0], wraps=True)))
    return result


def _put_under_mask(x: Buffer, indices: Sequence[Buffer | None], values: Buffer, accumulate: bool) -> Buffer | None:
    """`x[mask] = values` without counting, if every selected element gets the same values."""
    *skipped, mask = indices
    assert mask is not None
    first, end = len(skipped), len(skipped) + mask.rank
    if any(each is not None for each in skipped) or any(
        size != 1 for size in values.shape[: max(values.rank - x.rank + end, 0)]
    ):
        return None
    _require_broadcast(mask.shape, x.shape[:end])

    def element(*position: Index) -> Value:
        value = views.broadcast(values, (*(0,) * values.rank, *position[end:])).to(x.dtype)
        return where(
            mask[position[first:end]].to(torch.bool), x[position] + value if accumulate else value, x[position]
        )

    return compute(x.shape, element)


@lowers(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(x: Buffer, indices: Sequence[Buffer | None], values: Buffer, accumulate: bool) -> Buffer:
    if _is_mask(indices[-1]) and (filled := _put_under_mask(x, indices, values, accumulate)):
        return filled
    selection, result = _select(x, indices), pinned_copy(x)
    _require_broadcast(values.shape, selection.shape)

    def change(*position: Index) -> tuple[Sequence[Index], Value]:
        target = selection.source(position)
        value = views.broadcast(values, (*(0,) * values.rank, *position)).to(x.dtype)
        return target, result[target] + value if accumulate else value

    update(result, selection.shape, change)
    return result


def _put_along(x: Buffer, dim: int, chosen: Buffer, source: Buffer, *, wraps: bool, accumulate: bool) -> Buffer:
    """Write the slices of `source` along `dim` at the chosen positions of `x`."""
    result, chosen, axis = pinned_copy(at_least_1d(x)), at_least_1d(chosen), axis_of(x, dim)
    _require_broadcast(source.shape, with_item(result.shape, axis, chosen.count))

    def change(*position: Index) -> tuple[Sequence[Index], Value]:
        target = with_item(position, axis, checked(chosen[position[axis]], result.shape[axis], wraps=wraps))
        value = views.broadcast(source, position).to(x.dtype)
        return target, result[target] + value if accumulate else value

    update(result, with_item(result.shape, axis, chosen.count), change)
    return result if x.rank else views.reshape(result, ())


# torch decomposes these three into `index_put`, which wraps a negative position. In eager only `index_fill` does.
@lowers(aten.index_copy.default)
def index_copy(x: Buffer, dim: int, chosen: Buffer, source: Buffer) -> Buffer:
    return _put_along(x, dim, chosen, source, wraps=False, accumulate=False)


@lowers(aten.index_add.default)
def index_add(x: Buffer, dim: int, chosen: Buffer, source: Buffer, alpha: Operand) -> Buffer:
    dtype = dtypes.computed_in(x.dtype)
    scaled = compute(source.shape, lambda *i: source[i].to(dtype) * constant(alpha, dtype))
    return _put_along(x, dim, chosen, scaled, wraps=False, accumulate=True)


@lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Buffer, dim: int, chosen: Buffer, value: Buffer | Operand) -> Buffer:
    source = value if isinstance(value, Buffer) else views.filled((), value, x.dtype)
    return _put_along(x, dim, chosen, source, wraps=True, accumulate=False)


@lowers(aten.one_hot.default)
def one_hot(chosen: Buffer, _classes: Index, *, out: Result) -> Buffer:
    """torch's decomposition gives a row of zeros for a class that eager refuses."""
    classes = compute(chosen.shape, lambda *i: count(checked(chosen[i], out.shape[-1])))
    return compute(out.shape, lambda *i: equal(classes[i[:-1]], count(i[-1])).to(out.dtype))


@lowers(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(
    x: Buffer, chosen: Buffer, area: Sequence[Index], _stride: Any = (), _padding: Any = (), *, out: Result
) -> Buffer:
    planes = x.shape[: -len(area)]
    places, values = (views.reshape(each, (*planes, product(x.shape[-len(area) :]))) for each in (chosen, x))
    return views.reshape(scatter(views.filled((*planes, product(area)), 0, x.dtype), -1, places, values), out.shape)


@lowers(aten.put.default)
def put(x: Buffer, chosen: Buffer, values: Buffer, accumulate: bool) -> Buffer:
    if chosen.count == 0:
        return x
    flat, places, given = (views.reshape(each, (each.count,)) for each in (x, chosen, values))
    return views.reshape(index_put(flat, [places], given, accumulate), x.shape)


_COMBINES = {
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "maximum",
    "amin": "minimum",
}


def _scatter_into(result: Buffer, dim: int, chosen: Buffer, source: Buffer | Operand, combine: str | None) -> None:
    if chosen.count == 0:
        return
    chosen, axis = at_least_1d(chosen), axis_of(result, dim)
    values = at_least_1d(source) if isinstance(source, Buffer) else views.filled(chosen.shape, source, result.dtype)

    def change(*position: Index) -> tuple[Sequence[Index], Value]:
        target = with_item(position, axis, checked(chosen[position], result.shape[axis]))
        value = values[position].to(result.dtype)
        return target, apply(combine, result[target], value) if combine else value

    update(result, chosen.shape, change)


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(x: Buffer, dim: int, chosen: Buffer, source: Buffer | Operand, how: str | None = None) -> Buffer:
    result = pinned_copy(at_least_1d(x), dtypes.computed_in(x.dtype))
    _scatter_into(result, dim, chosen, source, _COMBINES[how] if how else None)
    return views.convert(result if x.rank else views.reshape(result, ()), x.dtype)


@lowers(aten.scatter_add.default)
def scatter_add(x: Buffer, dim: int, chosen: Buffer, source: Buffer) -> Buffer:
    return scatter(x, dim, chosen, source, "add")


@lowers(aten.scatter_reduce.two)
def scatter_reduce(x: Buffer, dim: int, chosen: Buffer, source: Buffer, how: str, include_self: bool) -> Buffer:
    start = x if include_self else scatter(x, dim, chosen, identity(_COMBINES[how], x.dtype))  # type: ignore[arg-type]
    result = scatter(start, dim, chosen, source, how)
    if how != "mean":
        return result
    counts = scatter(views.filled(x.shape, include_self, torch.int64), dim, chosen, 1, "add")

    def mean(*position: Index) -> Value:
        total, divisor = result[position], apply("maximum", counts[position], 1).to(x.dtype)
        return total / divisor if x.dtype in dtypes.FLOATS else floor_divide(total, divisor)

    return compute(x.shape, mean)


@lowers(aten.index_reduce.default)
def index_reduce(x: Buffer, dim: int, chosen: Buffer, source: Buffer, how: str, include_self: bool) -> Buffer:
    places, values, axis = at_least_1d(chosen), at_least_1d(source), axis_of(x, dim)
    return scatter_reduce(x, dim, compute(values.shape, lambda *i: places[i[axis]]), values, how, include_self)


@lowers(aten.masked_select.default)
def masked_select(x: Buffer, mask: Buffer) -> Buffer:
    pairs = zip_longest(reversed(x.shape), reversed(mask.shape), fillvalue=1)
    shape = [other if own == 1 else own for own, other in pairs][::-1] or [1]
    for each in (x, mask):
        _require_broadcast(each.shape, shape)
    whole = mask if mask.shape == tuple(shape) else views.expand(mask, shape)
    return index(views.expand(x, shape), [whole])


@lowers(aten.masked_scatter)
def masked_scatter(x: Buffer, mask: Buffer, source: Buffer, *, out: Result) -> Buffer:
    flat = views.reshape(views.expand(mask, out.shape), (views.expand(x, out.shape).count,))
    taken = scan(flat, 0, lambda a, b: a + b, torch.int64)

    def element(*position: Index) -> Value:
        place = flatten(position, out.shape)
        value = source[unflatten(checked(taken[place] - 1, source.count), source.shape)]
        return branch(constant(flat[place], torch.bool), value, views.broadcast(x, position))

    return compute(out.shape, element)
