"""Convolutions, channels last: as a matrix product over the padded input, or depthwise (csrc/depthwise.h)."""

from collections.abc import Sequence
from dataclasses import dataclass

from opcarve.native.ir import views
from opcarve.native.ir.index import Index, at_most, product, unflatten
from opcarve.native.ir.program import Buffer, compute
from opcarve.native.kernels.matmul import multiply, pack
from opcarve.native.kernels.tiles import PANEL, launch, operand, padded, pointer


@dataclass(frozen=True)
class Window:
    """A sliding window; each field has one entry for each spatial axis."""

    size: Sequence[Index]
    stride: Sequence[Index]
    before: Sequence[Index]
    dilation: Sequence[Index]

    def source(self, position: Sequence[Index], tap: Sequence[Index]) -> list[Index]:
        """The input position under a tap of the window at an output position."""
        axes = zip(position, tap, self.stride, self.before, self.dilation, strict=True)
        return [at * stride - before + offset * dilation for at, offset, stride, before, dilation in axes]


def without_padding(x: Buffer, window: Window) -> tuple[Buffer, Sequence[Index]]:
    """For a driver that pads as it reads: the tensor inside an explicit zero padding, and all the padding before it."""
    if x.zero_padding:
        inner, offsets = x.zero_padding
        axes = zip(offsets, inner.shape, x.shape, strict=True)
        if inner.shape[:2] == x.shape[:2] and all(
            at_most(0, a) and at_most(a + size, outer) for a, size, outer in axes
        ):
            return inner, [a + b for a, b in zip(window.before, offsets[2:], strict=True)]
    return x, window.before


def dense(x: Buffer, weight: Buffer, window: Window, groups: int, spatial: Sequence[Index]) -> Buffer:
    """[batch, channels, ...] by [outputs, channels / groups, ...]."""
    batch, channels, *sizes = x.shape
    outputs, depth = weight.shape[0] // groups, weight.shape[1]
    reach = [end + 1 for end in window.source([size - 1 for size in spatial], [size - 1 for size in window.size])]
    image = views.move_axis(x, 1, -1)
    if any(window.before) or not all(map(at_most, reach, sizes)):
        sizes = [end + before for end, before in zip(reach, window.before, strict=True)]
        image = views.pad(image, (0, *window.before, 0), (batch, *sizes, channels))
    image = operand(image, dense_axes=1 if product(window.size) == 1 else x.rank - 1)

    distances = [product((*sizes[axis + 1 :], channels, window.dilation[axis])) for axis in range(len(sizes))]
    taps = list(zip(window.size, distances, strict=True))
    if distances[-1] == depth:  # Neighbouring taps are neighbours in memory, and read as one longer run.
        depth *= taps.pop()[0]
    matrices = views.reshape(views.move_axis(weight, 1, -1), (groups, outputs, product(weight.shape[1:])))
    pixels = batch, *spatial
    grid = groups, product(pixels), outputs

    def first_tap(group: Index, pixel: Index) -> tuple[Index, ...]:
        item, *position = unflatten(pixel, pixels)
        return item, *(at * stride for at, stride in zip(position, window.stride, strict=True)), group * weight.shape[1]

    result = multiply(
        grid,
        depth,
        pointer(grid[:2], image, first_tap),
        pointer(grid[:1], pack(views.permute(matrices, (0, 2, 1))), lambda group: (group, 0, 0, 0)),
        (*pixels, weight.shape[0]),
        lambda group, pixel, column: (*unflatten(pixel, pixels), group * outputs + column),
        taps,
        "convolution",
    )
    return views.move_axis(result, -1, 1)


def depthwise(x: Buffer, weight: Buffer, window: Window, spatial: Sequence[Index]) -> Buffer:
    """Two spatial axes, and one input channel for each output."""
    x, before = without_padding(x, window)
    batch, inputs, height, width = x.shape
    channels, taps = weight.shape[0], product(window.size)
    image = operand(
        compute((batch, height, width, channels), lambda n, h, w, c: x[n, c // (channels // inputs), h, w]), 3
    )
    filters = pack(views.permute(views.reshape(weight, (channels, taps)), (1, 0)))
    pixels = batch, *spatial
    axes = {
        f"{axis}.{name}": values[place]
        for place, axis in enumerate(("down", "across"))
        for name, values in {
            "input": (height, width),
            "output": spatial,
            "taps": window.size,
            "stride": window.stride,
            "before": before,
            "dilation": window.dilation,
        }.items()
    }
    # A row of zeros, a tile, and a table of pointers that take two floats each.
    table = window.size[0] * ((spatial[1] + 4) * window.stride[1] + window.size[1] * window.dilation[1])
    result = launch(
        "depthwise",
        (1, product(pixels), channels),
        (*pixels, channels),
        lambda _, pixel, channel: (*unflatten(pixel, pixels), channel),
        padded(channels) * 5 + 256 * PANEL + 2 * table,
        image=pointer((batch,), image, lambda item: (item, 0, 0, 0)),
        filters=pointer((1,), filters, lambda _: (0, 0, 0)),
        **axes,
    )
    return views.move_axis(result, -1, 1)
