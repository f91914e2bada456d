"""Lowerings of linear, cubic and antialiased resizing, one axis after another. Nearest resizing is decomposed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from opcarve.native.ir import dtypes, views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute
from opcarve.native.ir.data_sizes import checked
from opcarve.native.ir.index import Index, ceil_divide, example, minimum
from opcarve.native.ir.reductions import over
from opcarve.native.ir.values import Value, apply, branch, constant, count, equal, ordered, reduce, same, where
from opcarve.native.ir.views import with_item
from opcarve.native.lowering.registry import Result, aten, lowers
from opcarve.native.lowering.sampling import CUBIC_A, cubic

_LINEAR_RADIUS, _CUBIC_RADIUS = 1, 2
"""How many inputs a filter reads on each side of an output's position."""
_ANTIALIASED_CUBIC_A = -0.5
_INT16_LIMIT = 2**15


@dataclass(frozen=True, kw_only=True)
class _Resize:
    """The resizing of one axis."""

    axis: int
    old_size: Index
    new_size: Index
    align_corners: bool
    factor: float | None
    """The scale factor, if the model gave one in place of a size."""

    def spacing(self, dtype: torch.dtype) -> Value:
        """Return how far apart in the input two neighbouring outputs are."""
        if self.align_corners:
            return where(count(self.new_size) > 1, constant(self.old_size - 1, dtype) / (self.new_size - 1), 0)
        return constant(1 / self.factor, dtype) if self.factor else constant(self.old_size, dtype) / self.new_size

    def position(self, i: Index, dtype: torch.dtype) -> Value:
        """Return where output `i` lies in the input, whose elements are at whole numbers."""
        output = count(i).to(dtype)
        return self.spacing(dtype) * output if self.align_corners else self.spacing(dtype) * (output + 0.5) - 0.5

    @property
    def keeps_size(self) -> Value:
        return same(self.old_size, self.new_size)

    def read(self, x: Buffer, index: Sequence[Index], source: Value) -> Value:
        """Return the element of `x` at `source` on this axis, and at `index` on the others."""
        return x[with_item(index, self.axis, checked(source, self.old_size))]

    def result(self, x: Buffer, element: Callable[..., Value]) -> Buffer:
        return compute(with_item(x.shape, self.axis, self.new_size), element)


def _linear(x: Buffer, resize: _Resize) -> Buffer:
    """Weigh both neighbours, as eager does. The shorter `a + (b - a) * t` would make NaN of an infinity."""
    last = resize.old_size - 1

    def position(i: Index) -> Value:
        scaled = resize.position(i, x.dtype)
        clamped = scaled if resize.align_corners else apply("maximum", scaled, 0)
        return where(resize.keeps_size, count(i).to(x.dtype), clamped)

    first = compute((resize.new_size,), lambda i: apply("minimum", position(i).to(torch.int64), last))
    fraction = compute((resize.new_size,), lambda i: apply("minimum", position(i) - first[i].to(x.dtype), 1))

    def element(*index: Index) -> Value:
        i = index[resize.axis]
        second = apply("minimum", first[i] + (~resize.keeps_size).to(torch.int64), last)
        return resize.read(x, index, first[i]) * (1 - fraction[i]) + resize.read(x, index, second) * fraction[i]

    return resize.result(x, element)


def _taps(resize: _Resize, dtype: torch.dtype, radius: int) -> tuple[Buffer, Buffer]:
    """Return, for each output, the `2 * radius` inputs around it and their weights. Past an edge, the edge is read."""
    last = resize.old_size - 1
    is_linear = radius == _LINEAR_RADIUS

    def position(i: Index) -> Value:
        return apply("maximum", resize.position(i, dtype), 0) if is_linear else resize.position(i, dtype)

    below = compute((resize.new_size,), lambda i: apply("minimum", apply("floor", position(i)), last))

    def source(i: Index, tap: Index) -> Value:
        return apply("minimum", apply("maximum", below[i].to(torch.int64) + (tap + 1 - radius), 0), last)

    def weight(i: Index, tap: Index) -> Value:
        distance = apply("abs", apply("minimum", position(i) - below[i], 1) - (tap + 1 - radius))
        return 1 - distance if is_linear else cubic(distance, CUBIC_A)

    shape = resize.new_size, 2 * radius
    return compute(shape, source), compute(shape, weight)


def _weighted_sum(x: Buffer, resize: _Resize, sources: Buffer, weights: Buffer) -> Buffer:
    def element(*index: Index) -> Value:
        i = index[resize.axis]
        first, *others = (
            resize.read(x, index, sources[i, tap]).to(weights.dtype) * weights[i, tap]
            for tap in range(example(sources.shape[1]))
        )
        return sum(others, first)

    return resize.result(x, element)


def _cubic(x: Buffer, resize: _Resize) -> Buffer:
    return _weighted_sum(x, resize, *_taps(resize, x.dtype, _CUBIC_RADIUS))


def _in_fixed_point(x: Buffer, resize: _Resize, radius: int) -> Buffer:
    """Resize uint8s exactly as eager does, which leaves alone an axis that keeps its size.

    The weights are in fixed point, with as many bits as leave the largest in an int16. Taps that read the same input,
    at an edge, are merged into the last of them before they are rounded.
    """
    last_tap = 2 * radius - 1
    sources, weights = _taps(resize, torch.float64, radius)

    def merged_weight(i: Index, tap: Index) -> Value:
        def term(earlier: Index) -> Value:
            return where(ordered(earlier, tap) & equal(sources[i, earlier], sources[i, tap]), weights[i, earlier], 0)

        return reduce("add", (last_tap + 1,), term)

    merged = compute(weights.shape, merged_weight)
    fits_15_bits = over(merged, [0, 1], "maximum")[0, 0] * _INT16_LIMIT + 0.5 < _INT16_LIMIT
    unit = compute((), lambda: where(fits_15_bits, constant(_INT16_LIMIT, torch.int32), _INT16_LIMIT // 2))[()]

    def fixed_weight(i: Index, tap: Index) -> Value:
        is_merged_away = ordered(tap + 1, last_tap) & equal(sources[i, tap], sources[i, minimum(tap + 1, last_tap)])
        scaled = where(is_merged_away, 0, merged[i, tap]) * unit.to(torch.float64)
        return where(scaled < 0, scaled - 0.5, scaled + 0.5).to(torch.int32)

    sums = _weighted_sum(x, resize, sources, compute(weights.shape, fixed_weight))

    def element(*index: Index) -> Value:
        rounded = apply("quotient", apply("maximum", sums[index] + apply("quotient", unit, 2), 0), unit)
        return branch(resize.keeps_size, x[index], apply("minimum", rounded, 255).to(torch.uint8))

    return compute(sums.shape, element)


def _lower_resize(*ops: object, of_floats: Callable[[Buffer, _Resize], Buffer], radius: int) -> None:
    @lowers(*ops, dtypes={*dtypes.FLOATS, torch.uint8})
    def interpolate(
        x: Buffer, _size: Sequence[Index] | None, align_corners: bool, factors: Sequence[float] | None, *, out: Result
    ) -> Buffer:
        result = views.convert(x, dtypes.computed_in(x.dtype))
        for axis in reversed(range(2, x.rank)):
            resize = _Resize(
                axis=axis,
                old_size=x.shape[axis],
                new_size=out.shape[axis],
                align_corners=align_corners,
                factor=factors[axis - 2] if factors else None,
            )
            result = _in_fixed_point(result, resize, radius) if x.dtype == torch.uint8 else of_floats(result, resize)
        return result


_lower_resize(
    aten.upsample_linear1d.vec,
    aten.upsample_bilinear2d.vec,
    aten.upsample_trilinear3d.vec,
    of_floats=_linear,
    radius=_LINEAR_RADIUS,
)
_lower_resize(aten.upsample_bicubic2d.vec, of_floats=_cubic, radius=_CUBIC_RADIUS)


def _largest_spacing(resize: _Resize) -> Index:
    """Return a whole number that `resize.spacing` never exceeds."""
    if resize.align_corners:
        return 2 * ceil_divide(resize.old_size, resize.new_size)
    return math.ceil(1 / resize.factor) if resize.factor else ceil_divide(resize.old_size, resize.new_size)


def _antialiased(x: Buffer, resize: _Resize, radius: int, filter_at: Callable[[Value], Value]) -> Buffer:
    """Resize one axis with a filter that widens as the image shrinks. `radius` is its radius before that."""
    if resize.new_size == resize.old_size:
        return x
    spacing = resize.spacing(x.dtype)
    stretch = apply("maximum", spacing, 1)
    support = radius * stretch
    taps = minimum(2 * radius * _largest_spacing(resize) + 2, resize.old_size)
    outputs = (resize.new_size,)

    def centre(i: Index) -> Value:
        return spacing * (count(i).to(x.dtype) + 0.5)

    first = compute(outputs, lambda i: apply("maximum", (centre(i) - support + 0.5).to(torch.int64), 0))
    end = compute(outputs, lambda i: apply("minimum", (centre(i) + support + 0.5).to(torch.int64), resize.old_size))

    def raw_weight(i: Index, tap: Index) -> Value:
        source = first[i] + tap
        distance = apply("abs", (source.to(x.dtype) - centre(i) + 0.5) / stretch)
        return where(source < end[i], filter_at(distance), 0)

    raw = compute((resize.new_size, taps), raw_weight)
    totals = over(raw, [1], "add")
    weights = compute(raw.shape, lambda i, tap: where(equal(totals[i, 0], 0), raw[i, tap], raw[i, tap] / totals[i, 0]))

    def element(*index: Index) -> Value:
        i = index[resize.axis]

        def term(tap: Index) -> Value:
            source = first[i] + tap
            return branch(source < end[i], resize.read(x, index, source) * weights[i, tap], 0)

        return reduce("add", (taps,), term)

    return resize.result(x, element)


def _lower_antialiased(op: object, radius: int, filter_at: Callable[[Value], Value]) -> None:
    @lowers(op, dtypes=dtypes.FLOATS)
    def interpolate(
        x: Buffer, size: Sequence[Index], align_corners: bool, height_factor: float | None, width_factor: float | None
    ) -> Buffer:
        height, width = size
        result = views.convert(x, dtypes.computed_in(x.dtype))
        for axis, length, factor in ((3, width, width_factor), (2, height, height_factor)):
            resize = _Resize(
                axis=axis, old_size=x.shape[axis], new_size=length, align_corners=align_corners, factor=factor
            )
            result = _antialiased(result, resize, radius, filter_at)
        return result


_lower_antialiased(
    aten._upsample_bilinear2d_aa.default, _LINEAR_RADIUS, lambda distance: apply("maximum", 1 - distance, 0)
)
_lower_antialiased(aten._upsample_bicubic2d_aa.default, _CUBIC_RADIUS, partial(cubic, a=_ANTIALIASED_CUBIC_A))
