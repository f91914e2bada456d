"""The lowering of `grid_sample`, which resamples an image or a volume at the positions that a grid gives."""

import itertools
from dataclasses import dataclass

import torch

from opcarve.native.ir import dtypes
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute
from opcarve.native.ir.data_sizes import checked
from opcarve.native.ir.index import Index
from opcarve.native.ir.values import Value, apply, branch, constant, equal, is_nan, where
from opcarve.native.lowering.arithmetic import clamp
from opcarve.native.lowering.registry import Result, aten, lowers

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)

CUBIC_A = -0.75
"""The parameter of the cubic filter that torch uses, except where it antialiases."""


def cubic(distance: Value, a: float) -> Value:
    """Return the weight that Keys' cubic convolution, with the parameter `a`, gives an input at some distance."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return where(distance < 1, near, where(distance >= 2, 0, far))


@dataclass(frozen=True, kw_only=True)
class _Sampler:
    """Finds what a grid's coordinate reads on one axis."""

    mode: int
    padding: int
    align_corners: bool
    is_image: bool
    """Whether the input has two spatial axes, and not three. Eager treats NaN differently in the two."""

    def taps(self, coordinate: Value, length: Index) -> list[tuple[Value, Value]]:
        """Return the positions that a coordinate from -1 to 1 reads, each with its weight."""
        size = constant(length, coordinate.dtype)
        position = (coordinate + 1) / 2 * (size - 1) if self.align_corners else ((coordinate + 1) * size - 1) / 2
        if self.mode == _CUBIC:
            around = [apply("floor", position) + offset for offset in (-1, 0, 1, 2)]
            return [(self._padded(tap, size), cubic(apply("abs", position - tap), CUBIC_A)) for tap in around]
        position = self._padded(position, size)
        if self.mode == _NEAREST:
            return [(apply("nearbyint", position), constant(1, size.dtype))]
        below = apply("floor", position)
        return [(below, below + 1 - position), (below + 1, position - below)]

    def _padded(self, position: Value, size: Value) -> Value:
        """Bring a position inside the axis, unless the padding is zeros."""
        if self.padding == _ZEROS:
            return position
        if self.padding == _REFLECTION:
            position = self._reflected(position, size)
        # Eager takes NaN to the first pixel of an image, and to the last of a volume.
        in_place_of_nan = 0 if self.is_image else size - 1
        return where(is_nan(position), in_place_of_nan, clamp(position, constant(0, size.dtype), size - 1))

    def _reflected(self, position: Value, size: Value) -> Value:
        low, span = (0.0, size - 1) if self.align_corners else (-0.5, size)
        distance = apply("abs", position - low)
        rest = apply("fmod", distance, span)
        flips = apply("floor", distance / span)
        return where(equal(span, 0), 0, where(equal(apply("fmod", flips, 2), 0), rest, span - rest) + low)


@lowers(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default, dtypes=dtypes.FLOATS)
def grid_sample(x: Buffer, grid: Buffer, mode: int, padding: int, align_corners: bool, *, out: Result) -> Buffer:
    dtype = dtypes.computed_in(x.dtype)
    area = x.shape[2:]
    sampler = _Sampler(mode=mode, padding=padding, align_corners=align_corners, is_image=len(area) == 2)

    def weighted_pixel(item: Index, channel: Index, taps: tuple[tuple[Value, Value], ...]) -> Value:
        """Return one term of a sample, given one tap on each axis."""
        valid = constant(True, torch.bool)
        weight = constant(1, dtype)
        source = []
        for (position, axis_weight), size in zip(taps, area, strict=True):
            valid = valid & (position >= 0) & (position < size)
            weight = weight * axis_weight
            source.append(checked(position, size))
        pixel = x[(item, channel, *source)].to(dtype)
        # In an image, eager weighs the zeros outside too, so a coordinate that is not finite gives NaN.
        return branch(valid, pixel, 0) * weight if sampler.is_image else branch(valid, pixel * weight, 0)

    def element(item: Index, channel: Index, *position: Index) -> Value:
        # The grid lists the last axis first.
        coordinates = [grid[(item, *position, axis)].to(dtype) for axis in reversed(range(len(area)))]
        sample = constant(0, dtype)
        for taps in itertools.product(*map(sampler.taps, coordinates, area)):
            sample = sample + weighted_pixel(item, channel, taps)
        return sample.to(x.dtype)

    return compute(out.shape, element)
