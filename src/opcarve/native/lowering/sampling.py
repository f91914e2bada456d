"""Resampling at the positions that a grid gives."""

import itertools

import torch

from opcarve.native.ir import dtypes
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, origin
from opcarve.native.ir.index import Index
from opcarve.native.ir.values import (
    Value,
    apply,
    branch,
    constant,
    equal,
    is_nan,
    lookup,
    where,
)
from opcarve.native.lowering.arithmetic import clamp
from opcarve.native.lowering.registry import Result, aten, lowers

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def cubic(distance: Value, a: float) -> Value:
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
            (_padded(at, size, padding, align_corners, flat), cubic(apply("abs", position - at), -0.75))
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
