"""Resampling at computed positions: grid_sample, and linear and antialiased resizing. The rest is decomposed."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch

from opcarve.native.ir import dtypes, views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, origin
from opcarve.native.ir.index import Index, ceil_divide, minimum
from opcarve.native.ir.reductions import over
from opcarve.native.ir.values import (
    Value,
    apply,
    branch,
    constant,
    count,
    equal,
    is_nan,
    lookup,
    ordered,
    reduce,
    where,
)
from opcarve.native.ir.views import with_item
from opcarve.native.lowering.arithmetic import clamp
from opcarve.native.lowering.registry import Result, aten, lowers

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _cubic(distance: Value, a: float) -> Value:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return where(distance < 1, near, where(distance >= 2, 0, far))


def _padded(position: Value, size: Value, padding: int, align_corners: bool, flat: bool) -> Value:
    if padding == _REFLECTION:
        low, span = (0.0, size - 1) if align_corners else (-0.5, size)
        distance = apply("abs", position - low)
        rest, turns = apply("fmod", distance, span), apply("floor", distance / span)
        position = where(equal(span, 0), 0, where(equal(apply("fmod", turns, 2), 0), rest, span - rest) + low)
    if padding == _ZEROS:
        return position
    # Eager takes NaN to the first pixel of an image, and to the last of a volume.
    return where(is_nan(position), 0 if flat else size - 1, clamp(position, constant(0, size.dtype), size - 1))


def _taps(
    coordinate: Value, length: Index, mode: int, padding: int, align_corners: bool, flat: bool
) -> list[tuple[Value, Value]]:
    """The positions on one axis that a coordinate reads, each with its weight."""
    size = constant(length, coordinate.dtype)
    position = (coordinate + 1) / 2 * (size - 1) if align_corners else ((coordinate + 1) * size - 1) / 2
    if mode == _CUBIC:
        around = [apply("floor", position) + offset for offset in (-1, 0, 1, 2)]
        return [
            (_padded(at, size, padding, align_corners, flat), _cubic(apply("abs", position - at), -0.75))
            for at in around
        ]
    position = _padded(position, size, padding, align_corners, flat)
    if mode == _NEAREST:
        return [(apply("nearbyint", position), constant(1, size.dtype))]
    below = apply("floor", position)
    return [(below, below + 1 - position), (below + 1, position - below)]


@lowers(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default, dtypes=dtypes.FLOATS)
def grid_sample(x: Buffer, grid: Buffer, mode: int, padding: int, align_corners: bool, *, out: Result) -> Buffer:
    dtype, area = dtypes.computed_in(x.dtype), x.shape[2:]
    flat = len(area) == 2

    def element(n: Index, channel: Index, *place: Index) -> Value:
        # The grid lists the last axis first.
        coordinates = [grid[(n, *place, len(area) - 1 - axis)].to(dtype) for axis in range(len(area))]
        total = constant(0, dtype)
        for corner in itertools.product(
            *(_taps(c, size, mode, padding, align_corners, flat) for c, size in zip(coordinates, area, strict=True))
        ):
            valid, weight, source = constant(True, torch.bool), constant(1, dtype), []
            for (position, share), size in zip(corner, area, strict=True):
                valid, weight = valid & (position >= 0) & (position < size), weight * share
                source.append(lookup(position, size, False, origin()))
            pixel = x[(n, channel, *source)].to(dtype)
            # In an image, eager weighs the zeros outside too, so a coordinate that is not finite gives NaN.
            total = total + (branch(valid, pixel, 0) * weight if flat else branch(valid, pixel * weight, 0))
        return total.to(x.dtype)

    return compute(out.shape, element)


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


@lowers(aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec)
def resize_linearly(
    x: Buffer, _size: Sequence[Index] | None, align_corners: bool, factors: Sequence[float] | None, *, out: Result
) -> Buffer:
    is_float = x.dtype in dtypes.FLOATS
    result = views.convert(x, dtypes.computed_in(x.dtype) if is_float else torch.float32)
    for axis in reversed(range(2, x.rank)):
        result = _linear(result, axis, out.shape[axis], align_corners, factors[axis - 2] if factors else None)
    return result if is_float else compute(out.shape, lambda *index: apply("nearbyint", result[index]))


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
