"""Linear, cubic and antialiased resizing, one axis after another. Nearest resizing is decomposed."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from opcarve.native.ir import dtypes, views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, origin
from opcarve.native.ir.index import Index, ceil_divide, example, minimum
from opcarve.native.ir.reductions import over
from opcarve.native.ir.values import (
    Value,
    apply,
    branch,
    constant,
    count,
    equal,
    lookup,
    ordered,
    reduce,
    where,
)
from opcarve.native.ir.views import with_item
from opcarve.native.lowering.registry import Result, aten, lowers
from opcarve.native.lowering.sampling import cubic


def _scale(size: Index, length: Index, align_corners: bool, factor: float | None, dtype: torch.dtype) -> Value:
    """How far apart in the input two neighbouring outputs are."""
    if align_corners:
        return where(count(length) > 1, constant(size - 1, dtype) / (length - 1), 0)
    return constant(1 / factor, dtype) if factor else constant(size, dtype) / length


def _linear(x: Buffer, axis: int, length: Index, align_corners: bool, factor: float | None) -> Buffer:
    """Resize one axis. As in eager each neighbour is weighed, where `a + (b - a) * t` would make NaN of an infinity."""
    size, dtype = x.shape[axis], x.dtype
    scale, unchanged = _scale(size, length, align_corners, factor, dtype), ordered(size, length) & ordered(length, size)

    def position(i: Index) -> Value:
        at = count(i).to(dtype)
        return where(unchanged, at, scale * at if align_corners else apply("maximum", scale * (at + 0.5) - 0.5, 0))

    first = compute((length,), lambda i: apply("minimum", position(i).to(torch.int64), size - 1))
    share = compute((length,), lambda i: apply("minimum", position(i) - first[i].to(dtype), 1))

    def element(*index: Index) -> Value:
        i = index[axis]
        second = apply("minimum", first[i] + (~unchanged).to(torch.int64), size - 1)
        a, b = (x[with_item(index, axis, lookup(each, size, False, origin()))] for each in (first[i], second))
        return a * (1 - share[i]) + b * share[i]

    return compute(with_item(x.shape, axis, length), element)


def _taps(
    size: Index, length: Index, align_corners: bool, factor: float | None, dtype: torch.dtype, reach: int
) -> tuple[Buffer, Buffer]:
    """For each output, the `2 * reach` inputs around it and their weights, which are linear for a reach of 1 and
    cubic for 2. Beyond an edge, the edge is read again."""
    scale = _scale(size, length, align_corners, factor, dtype)

    def position(i: Index) -> Value:
        at = scale * count(i).to(dtype) if align_corners else scale * (count(i).to(dtype) + 0.5) - 0.5
        return apply("maximum", at, 0) if reach == 1 else at

    below = compute((length,), lambda i: apply("minimum", apply("floor", position(i)), size - 1))

    def source(i: Index, tap: Index) -> Value:
        return apply("minimum", apply("maximum", below[i].to(torch.int64) + (tap + 1 - reach), 0), size - 1)

    def weight(i: Index, tap: Index) -> Value:
        distance = apply("abs", apply("minimum", position(i) - below[i], 1) - (tap + 1 - reach))
        return 1 - distance if reach == 1 else cubic(distance, -0.75)

    return compute((length, 2 * reach), source), compute((length, 2 * reach), weight)


def _weighed(x: Buffer, axis: int, sources: Buffer, weights: Buffer) -> Buffer:
    def term(index: Sequence[Index], tap: int) -> Value:
        source = lookup(sources[index[axis], tap], x.shape[axis], False, origin())
        return x[with_item(index, axis, source)].to(weights.dtype) * weights[index[axis], tap]

    def element(*index: Index) -> Value:
        return sum((term(index, tap) for tap in range(1, example(sources.shape[1]))), term(index, 0))

    return compute(with_item(x.shape, axis, sources.shape[0]), element)


def _cubically(x: Buffer, axis: int, length: Index, align_corners: bool, factor: float | None) -> Buffer:
    return _weighed(x, axis, *_taps(x.shape[axis], length, align_corners, factor, x.dtype, reach=2))


def _in_bytes(x: Buffer, axis: int, length: Index, align_corners: bool, factor: float | None, *, reach: int) -> Buffer:
    """As eager does it: in fixed point, with as many bits as leave the largest weight in an int16, and with the taps
    that read one input joined into the last of them. An axis that keeps its size is left alone."""
    size, last = x.shape[axis], 2 * reach - 1
    sources, weights = _taps(size, length, align_corners, factor, torch.float64, reach)

    def so_far(i: Index, tap: Index) -> Value:
        def joined(other: Index) -> Value:
            return where(ordered(other, tap) & equal(sources[i, other], sources[i, tap]), weights[i, other], 0)

        return reduce("add", (last + 1,), joined)

    running = compute(weights.shape, so_far)
    largest = over(running, [0, 1], "maximum")
    one = compute((), lambda: where(largest[0, 0] * 2**15 + 0.5 < 2**15, constant(2**15, torch.int32), 2**14))

    def fixed(i: Index, tap: Index) -> Value:
        is_joined = ordered(tap + 1, last) & equal(sources[i, tap], sources[i, minimum(tap + 1, last)])
        scaled = where(is_joined, 0, running[i, tap]) * one[()].to(torch.float64)
        return where(scaled < 0, scaled - 0.5, scaled + 0.5).to(torch.int32)

    sums = _weighed(x, axis, sources, compute(weights.shape, fixed))

    def element(*index: Index) -> Value:
        level = apply("quotient", apply("maximum", sums[index] + apply("quotient", one[()], 2), 0), one[()])
        is_unchanged = ordered(size, length) & ordered(length, size)
        return branch(is_unchanged, x[index], apply("minimum", level, 255).to(torch.uint8))

    return compute(sums.shape, element)


def _resizes(*ops: object, of_floats: Callable[..., Buffer], reach: int) -> None:
    @lowers(*ops, dtypes={*dtypes.FLOATS, torch.uint8})
    def resize(
        x: Buffer, _size: Sequence[Index] | None, align_corners: bool, factors: Sequence[float] | None, *, out: Result
    ) -> Buffer:
        along = partial(_in_bytes, reach=reach) if x.dtype == torch.uint8 else of_floats
        result = x if x.dtype == torch.uint8 else views.convert(x, dtypes.computed_in(x.dtype))
        for axis in reversed(range(2, x.rank)):
            result = along(result, axis, out.shape[axis], align_corners, factors[axis - 2] if factors else None)
        return result


_resizes(
    aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec, of_floats=_linear, reach=1
)
_resizes(aten.upsample_bicubic2d.vec, of_floats=_cubically, reach=2)


def _antialiased(
    x: Buffer,
    axis: int,
    length: Index,
    align_corners: bool,
    factor: float | None,
    reach: int,
    shape: Callable[[Value], Value],
) -> Buffer:
    """Resize one axis with a filter that widens as the image shrinks. `reach` is its radius before that."""
    size, dtype = x.shape[axis], x.dtype
    if length == size:
        return x
    scale = _scale(size, length, align_corners, factor, dtype)
    stretch = apply("maximum", scale, 1)
    widest = (
        ceil_divide(size, length) * (2 if align_corners else 1)
        if align_corners or not factor
        else math.ceil(1 / factor)
    )
    taps = minimum(2 * reach * widest + 2, size)

    def centre(i: Index) -> Value:
        return scale * (count(i).to(dtype) + 0.5)

    first = compute((length,), lambda i: apply("maximum", (centre(i) - reach * stretch + 0.5).to(torch.int64), 0))
    end = compute((length,), lambda i: apply("minimum", (centre(i) + reach * stretch + 0.5).to(torch.int64), size))

    def weight(i: Index, tap: Index) -> Value:
        source = first[i] + tap
        return where(source < end[i], shape(apply("abs", (source.to(dtype) - centre(i) + 0.5) / stretch)), 0)

    raw = compute((length, taps), weight)
    totals = over(raw, [1], "add")
    weights = compute(raw.shape, lambda i, tap: where(equal(totals[i, 0], 0), raw[i, tap], raw[i, tap] / totals[i, 0]))

    def element(*index: Index) -> Value:
        def term(tap: Index) -> Value:
            source = first[index[axis]] + tap
            value = x[with_item(index, axis, lookup(source, size, False, origin()))]
            return branch(source < end[index[axis]], value * weights[index[axis], tap], 0)

        return reduce("add", (taps,), term)

    return compute(with_item(x.shape, axis, length), element)


def _resizes_antialiased(op: object, reach: int, shape: Callable[[Value], Value]) -> None:
    @lowers(op, dtypes=dtypes.FLOATS)
    def resize(
        x: Buffer, size: Sequence[Index], align_corners: bool, down: float | None, across: float | None
    ) -> Buffer:
        wide = _antialiased(
            views.convert(x, dtypes.computed_in(x.dtype)), 3, size[1], align_corners, across, reach, shape
        )
        return _antialiased(wide, 2, size[0], align_corners, down, reach, shape)


_resizes_antialiased(aten._upsample_bilinear2d_aa.default, 1, lambda distance: apply("maximum", 1 - distance, 0))
_resizes_antialiased(aten._upsample_bicubic2d_aa.default, 2, lambda distance: cubic(distance, -0.5))
