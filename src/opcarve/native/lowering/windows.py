"""Convolution and pooling."""

import dataclasses
from collections.abc import Sequence

from opcarve.native.ir import dtypes, views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, result_of
from opcarve.native.ir.index import Index, ceil_divide, flatten, interval, maximum, minimum, product
from opcarve.native.ir.steps import Convolution, Window
from opcarve.native.ir.values import (
    Combine,
    Value,
    apply,
    branch,
    count,
    equal,
    identity,
    inside,
    is_nan,
    ordered,
    reduce,
    where,
)
from opcarve.native.lowering.registry import Result, aten, lowers
from opcarve.native.lowering.transposed import transposed_convolution

Sizes = Sequence[Index]


def _window(rank: int, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = (1,)) -> Window:
    """torch lets one number stand for every axis, and an empty stride for the window's size."""
    return Window(
        *(list(each) * rank if len(each) == 1 else each for each in (size, stride or size, padding, dilation))
    )


@lowers(aten.convolution.default)
def convolution(
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    _output_padding: Sizes,
    groups: int,
    *,
    out: Result,
) -> Buffer:
    window = _window(x.rank - 2, weight.shape[2:], stride, padding, dilation)

    def biased(sums: Buffer, channel_axis: int) -> Buffer:
        def element(*index: Index) -> Value:
            return (sums[index] + bias[index[channel_axis]].to(sums.dtype) if bias else sums[index]).to(out.dtype)

        return compute(sums.shape, element)

    if transposed:
        return views.move_axis(biased(transposed_convolution(x, weight, window, groups, out.shape), -1), -1, 1)
    return biased(result_of(Convolution(x, weight, window, groups, out.shape[2:])), 1)


def _pool(x: Buffer, window: Window, index: Sizes, combine: Combine) -> Value:
    rank, dtype = len(window.size), dtypes.computed_in(x.dtype)

    def term(*tap: Index) -> Value:
        source = window.source(index[-rank:], tap)
        return branch(inside(source, x.shape[-rank:]), x[(*index[:-rank], *source)].to(dtype), identity(combine, dtype))

    return reduce(combine, window.size, term)


def _position_of_best(x: Buffer, best: Value, outer: Sizes, source: Sizes, valid: Value) -> Value:
    """A number whose maximum over a window decodes to eager's index: the first of the best, or the last NaN."""
    area, value = x.shape[-len(source) :], x[(*outer, *source)]
    position, none = count(flatten(source, area)), -product(area) - 1
    return branch(valid, where(is_nan(value), position, where(equal(value, best), -1 - position, none)), none)


def _decoded(code: Value) -> Value:
    return where(code < 0, -1 - code, code)


def _max_pool(rank: int, op: object) -> None:
    @lowers(op)
    def max_pool(
        x: Buffer, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, _ceil: bool, *, out: Result
    ) -> list[Buffer]:
        window = _window(rank, size, stride, padding, dilation)
        values = compute(out.shape, lambda *index: _pool(x, window, index, "maximum").to(x.dtype))

        def position(*index: Index) -> Value:
            def term(*tap: Index) -> Value:
                source = window.source(index[-rank:], tap)
                return _position_of_best(x, values[index], index[:-rank], source, inside(source, x.shape[-rank:]))

            return _decoded(reduce("maximum", window.size, term))

        return [values, compute(out.shape, position)]


def _divided(total: Value, divisor: Index) -> Value:
    return apply("div" if total.dtype in dtypes.FLOATS else "quotient", total, divisor)


def _average_pool(rank: int, op: object) -> None:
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
        window = _window(rank, size, stride, padding)

        def element(*index: Index) -> Value:
            # A window that overhangs the padding never counts the overhang.
            counted = []
            starts = window.source(index[-rank:], [0] * rank)
            for start, taps, pad, length in zip(starts, window.size, window.before, x.shape[-rank:], strict=True):
                margin = pad if count_padding else 0
                counted.append(minimum(start + taps, length + margin) - maximum(start, -margin))
            return _divided(_pool(x, window, index, "add"), divisor or product(counted)).to(x.dtype)

        return compute(out.shape, element)


@dataclasses.dataclass(frozen=True)
class _Bins:
    """The part of the input that adaptive pooling gives to one output."""

    starts: Sizes
    ends: Sizes
    widest: Sizes

    @staticmethod
    def of(position: Sizes, inputs: Sizes, outputs: Sizes) -> "_Bins":
        axes = list(zip(position, inputs, outputs, strict=True))
        return _Bins(
            [at * size // bins for at, size, bins in axes],
            [ceil_divide((at + 1) * size, bins) for at, size, bins in axes],
            [size // bins + (0 if interval(size % bins)[1] == 0 else 2) for _, size, bins in axes],
        )

    def at(self, tap: Sizes) -> tuple[Sizes, Value]:
        source = [start + offset for start, offset in zip(self.starts, tap, strict=True)]
        valid = ordered(0, 0)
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
    def element(*index: Index) -> Value:
        bins = _Bins.of(index[-len(size) :], x.shape[-len(size) :], size)
        area = product(end - start for start, end in zip(bins.starts, bins.ends, strict=True))
        return (bins.pool(x, index[: -len(size)], "add") / area).to(x.dtype)

    return compute(out.shape, element)


@lowers(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default, dtypes=dtypes.FLOATS)
def adaptive_max_pool(x: Buffer, size: Sizes, *, out: Result) -> list[Buffer]:
    rank = len(size)

    def bins(index: Sizes) -> _Bins:
        return _Bins.of(index[-rank:], x.shape[-rank:], size)

    values = compute(out.shape, lambda *index: bins(index).pool(x, index[:-rank], "maximum").to(x.dtype))

    def position(*index: Index) -> Value:
        own = bins(index)
        return _decoded(
            reduce("maximum", own.widest, lambda *tap: _position_of_best(x, values[index], index[:-rank], *own.at(tap)))
        )

    return [values, compute(out.shape, position)]


_max_pool(2, aten.max_pool2d_with_indices.default)
_max_pool(3, aten.max_pool3d_with_indices.default)
_average_pool(2, aten.avg_pool2d.default)
_average_pool(3, aten.avg_pool3d.default)
