"""Lowerings of max, average and adaptive pooling."""

import dataclasses

import torch

from opcarve.native.ir import dtypes
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute
from opcarve.native.ir.index import Index, ceil_divide, interval, maximum, minimum, product
from opcarve.native.ir.offsets import flatten
from opcarve.native.ir.steps import Window
from opcarve.native.ir.values import (
    Combine,
    Value,
    apply,
    branch,
    constant,
    count,
    equal,
    identity,
    inside,
    is_nan,
    ordered,
    reduce,
    where,
)
from opcarve.native.lowering.convolution import Sizes, window_of
from opcarve.native.lowering.registry import Result, aten, lowers


def _pool(x: Buffer, window: Window, index: Sizes, combine: Combine) -> Value:
    """Combine the elements under the window of one output, leaving out the padding."""
    rank = len(window.size)
    dtype = dtypes.computed_in(x.dtype)

    def term(*tap: Index) -> Value:
        source = window.source(index[-rank:], tap)
        return branch(inside(source, x.shape[-rank:]), x[(*index[:-rank], *source)].to(dtype), identity(combine, dtype))

    return reduce(combine, window.size, term)


def _ranked_position(x: Buffer, best: Value, outer: Sizes, source: Sizes, valid: Value) -> Value:
    """Return a number whose maximum over a window decodes to eager's index: of the first best, or of the last NaN.

    A NaN gives its position, a best element `-1 - position`, and any other something lower still.
    """
    area = x.shape[-len(source) :]
    value = x[(*outer, *source)]
    position = count(flatten(source, area))
    lowest = -product(area) - 1
    return branch(valid, where(is_nan(value), position, where(equal(value, best), -1 - position, lowest)), lowest)


def _decoded_position(ranked: Value) -> Value:
    return where(ranked < 0, -1 - ranked, ranked)


def _lower_max_pool(rank: int, op: object) -> None:
    @lowers(op)
    def max_pool(
        x: Buffer, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, _ceil: bool, *, out: Result
    ) -> list[Buffer]:
        window = window_of(rank, size, stride, padding, dilation)
        values = compute(out.shape, lambda *index: _pool(x, window, index, "maximum").to(x.dtype))

        def position(*index: Index) -> Value:
            def term(*tap: Index) -> Value:
                source = window.source(index[-rank:], tap)
                return _ranked_position(x, values[index], index[:-rank], source, inside(source, x.shape[-rank:]))

            return _decoded_position(reduce("maximum", window.size, term))

        return [values, compute(out.shape, position)]


_lower_max_pool(2, aten.max_pool2d_with_indices.default)
_lower_max_pool(3, aten.max_pool3d_with_indices.default)


def _lower_average_pool(rank: int, op: object) -> None:
    @lowers(op)
    def average_pool(
        x: Buffer,
        size: Sizes,
        stride: Sizes,
        padding: Sizes,
        _ceil: bool,
        count_padding: bool,
        divisor: int | None,
        *,
        out: Result,
    ) -> Buffer:
        window = window_of(rank, size, stride, padding)
        division = "div" if x.dtype in dtypes.FLOATS else "quotient"

        def element(*index: Index) -> Value:
            # A window that overhangs the padding never counts the overhang.
            counted_sizes = []
            starts = window.source(index[-rank:], [0] * rank)
            for start, taps, pad, length in zip(starts, window.size, window.before, x.shape[-rank:], strict=True):
                margin = pad if count_padding else 0
                counted_sizes.append(minimum(start + taps, length + margin) - maximum(start, -margin))
            return apply(division, _pool(x, window, index, "add"), divisor or product(counted_sizes)).to(x.dtype)

        return compute(out.shape, element)


_lower_average_pool(2, aten.avg_pool2d.default)
_lower_average_pool(3, aten.avg_pool3d.default)


@dataclasses.dataclass(frozen=True)
class _Bin:
    """The part of the input that adaptive pooling gives to one output. Each field has an item for each spatial axis."""

    starts: Sizes
    ends: Sizes
    widest: Sizes
    """A bound on the size of every output's bin, which is what the loops run to."""

    @staticmethod
    def of(position: Sizes, input_sizes: Sizes, output_sizes: Sizes) -> "_Bin":
        axes = list(zip(position, input_sizes, output_sizes, strict=True))
        return _Bin(
            starts=[at * size // bins for at, size, bins in axes],
            ends=[ceil_divide((at + 1) * size, bins) for at, size, bins in axes],
            # Where the bins do not divide the axis, rounding can widen one at both ends.
            widest=[size // bins + (0 if interval(size % bins)[1] == 0 else 2) for _, size, bins in axes],
        )

    def at(self, tap: Sizes) -> tuple[Sizes, Value]:
        """Return the input position of a tap, and the condition that it is in the bin."""
        source = [start + offset for start, offset in zip(self.starts, tap, strict=True)]
        valid = constant(True, torch.bool)
        for position, end in zip(source, self.ends, strict=True):
            valid = valid & ordered(position, end - 1)
        return source, valid

    def pool(self, x: Buffer, outer: Sizes, combine: Combine) -> Value:
        dtype = dtypes.computed_in(x.dtype)

        def term(*tap: Index) -> Value:
            source, valid = self.at(tap)
            return branch(valid, x[(*outer, *source)].to(dtype), identity(combine, dtype))

        return reduce(combine, self.widest, term)


@lowers(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default, dtypes=dtypes.FLOATS)
def adaptive_average_pool(x: Buffer, size: Sizes, *, out: Result) -> Buffer:
    rank = len(size)

    def element(*index: Index) -> Value:
        region = _Bin.of(index[-rank:], x.shape[-rank:], size)
        area = product(end - start for start, end in zip(region.starts, region.ends, strict=True))
        return (region.pool(x, index[:-rank], "add") / area).to(x.dtype)

    return compute(out.shape, element)


@lowers(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default, dtypes=dtypes.FLOATS)
def adaptive_max_pool(x: Buffer, size: Sizes, *, out: Result) -> list[Buffer]:
    rank = len(size)

    def bin_of(index: Sizes) -> _Bin:
        return _Bin.of(index[-rank:], x.shape[-rank:], size)

    values = compute(out.shape, lambda *index: bin_of(index).pool(x, index[:-rank], "maximum").to(x.dtype))

    def position(*index: Index) -> Value:
        region = bin_of(index)

        def term(*tap: Index) -> Value:
            return _ranked_position(x, values[index], index[:-rank], *region.at(tap))

        return _decoded_position(reduce("maximum", region.widest, term))

    return [values, compute(out.shape, position)]
