"""The lowering of convolution."""

from collections.abc import Sequence

from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, result_of
from opcarve.native.ir.index import Index
from opcarve.native.ir.steps import Convolution, Window
from opcarve.native.ir.values import (
    Value,
)
from opcarve.native.lowering.registry import Result, aten, lowers
from opcarve.native.lowering.transposed import transposed_convolution

Sizes = Sequence[Index]


def window_of(rank: int, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = (1,)) -> Window:
    """Read torch's arguments, in which one number may stand for every axis, and no stride for the window's size."""

    def by_axis(numbers: Sizes) -> Sizes:
        return list(numbers) * rank if len(numbers) == 1 else numbers

    return Window(by_axis(size), by_axis(stride or size), by_axis(padding), by_axis(dilation))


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
    window = window_of(x.rank - 2, weight.shape[2:], stride, padding, dilation)

    def with_bias(sums: Buffer, channel_axis: int) -> Buffer:
        def element(*index: Index) -> Value:
            value = sums[index] + bias[index[channel_axis]].to(sums.dtype) if bias else sums[index]
            return value.to(out.dtype)

        return compute(sums.shape, element)

    if transposed:
        channels_last = transposed_convolution(x, weight, window, groups, out.shape)
        return views.move_axis(with_bias(channels_last, channel_axis=-1), -1, 1)
    return with_bias(result_of(Convolution(x, weight, window, groups, out.shape[2:])), channel_axis=1)
