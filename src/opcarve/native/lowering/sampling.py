"""Resampling at computed positions: grid_sample and antialiased resizing. Plain resizing comes by decomposition."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch

from opcarve.native.ir import dtypes, views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, origin
from opcarve.native.ir.index import Index, ceil_divide, minimum
from opcarve.native.ir.reductions import over
from opcarve.native.ir.values import Value, apply, branch, constant, count, equal, lookup, reduce, where
from opcarve.native.ir.views import with_item
from opcarve.native.lowering.arithmetic import clamp
from opcarve.native.lowering.registry import Result, aten, lowers

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _cubic(distance: Value, a: float) -> Value:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return where(
        distance < 1, near, where(distance < 2, ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a, 0)
    )


def _padded(position: Value, size: Value, padding: int, align_corners: bool) -> Value:
    if padding == _REFLECTION:
        low, span = (0.0, size - 1) if align_corners else (-0.5, size)
        distance = apply("abs", position - low)
        rest, turns = apply("fmod", distance, span), apply("floor", distance / span)
        position = where(equal(span, 0), 0, where(equal(apply("fmod", turns, 2), 0), rest, span - rest) + low)
    return position if padding == _ZEROS else clamp(position, constant(0, size.dtype), size - 1)


def _taps(coordinate: Value, length: Index, mode: int, padding: int, align_corners: bool) -> list[tuple[Value, Value]]:
    """The positions on one axis that a coordinate reads, each with its weight."""
    size = constant(length, coordinate.dtype)
    position = (coordinate + 1) / 2 * (size - 1) if align_corners else ((coordinate + 1) * size - 1) / 2
    if mode == _CUBIC:
        around = [apply("floor", position) + offset for offset in (-1, 0, 1, 2)]
        return [
            (_padded(at, size, padding, align_corners), _cubic(apply("abs", position - at), -0.75)) for at in around
        ]
    position = _padded(position, size, padding, align_corners)
    if mode == _NEAREST:
        return [(apply("nearbyint", position), constant(1, size.dtype))]
    below = apply("floor", position)
    return [(below, below + 1 - position), (below + 1, position - below)]


@lowers(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default, dtypes=dtypes.FLOATS)
def grid_sample(x: Buffer, grid: Buffer, mode: int, padding: int, align_corners: bool, *, out: Result) -> Buffer:
    dtype, area = dtypes.computed_in(x.dtype), x.shape[2:]

    def element(n: Index, channel: Index, *place: Index) -> Value:
        # The grid lists the last axis first.
        coordinates = [grid[(n, *place, len(area) - 1 - axis)].to(dtype) for axis in range(len(area))]
        total = constant(0, dtype)
        for corner in itertools.product(
            *(_taps(c, size, mode, padding, align_corners) for c, size in zip(coordinates, area, strict=True))
        ):
            valid, weight, source = constant(True, torch.bool), constant(1, dtype), []
            for (position, share), size in zip(corner, area, strict=True):
                valid, weight = valid & (position >= 0) & (position < size), weight * share
                source.append(lookup(position, size, False, origin()))
            total = total + branch(valid, x[(n, channel, *source)].to(dtype) * weight, 0)
        return total.to(x.dtype)

    return compute(out.shape, element)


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
    if align_corners:
        scale = where(count(length) > 1, constant(size - 1, dtype) / (length - 1), 0)
    else:
        scale = constant(1 / factor, dtype) if factor else constant(size, dtype) / length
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


def _resize(op: object, reach: int, shape: Callable[[Value], Value]) -> None:
    @lowers(op, dtypes=dtypes.FLOATS)
    def resize(
        x: Buffer, size: Sequence[Index], align_corners: bool, down: float | None, across: float | None
    ) -> Buffer:
        wide = _antialiased(
            views.convert(x, dtypes.computed_in(x.dtype)), 3, size[1], align_corners, across, reach, shape
        )
        return _antialiased(wide, 2, size[0], align_corners, down, reach, shape)


_resize(aten._upsample_bilinear2d_aa.default, 1, lambda distance: apply("maximum", 1 - distance, 0))
_resize(aten._upsample_bicubic2d_aa.default, 2, lambda distance: _cubic(distance, -0.5))
