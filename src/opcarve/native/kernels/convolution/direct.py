"""Any convolution, channels last, as a matrix product over the padded image (matmul.h)."""

import math
from collections.abc import Sequence

import torch
from torch.nn.functional import pad

from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import shared
from opcarve.native.ir.index import Index, at_most, example, product, unflatten
from opcarve.native.ir.steps import Convolution, QuantizedInput, Window
from opcarve.native.kernels.driver import Driver, fit_float32, matrix_pointer, operand, pointer
from opcarve.native.kernels.formats.bfloat16_pairs import BFLOAT16_PAIRS
from opcarve.native.kernels.matmul.bfloat16 import bfloat16_operand, bfloat16_steps, elements_per_word
from opcarve.native.kernels.matmul.matmul_float import multiply, pack_at_run_time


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


def by_axis(**settings: Sequence[Index]) -> dict[str, Index]:
    """A driver's `down` and `across` fields, from pairs of values."""
    return {
        f"{axis}.{name}": values[place]
        for place, axis in enumerate(("down", "across"))
        for name, values in settings.items()
    }


def packed_filters(step: Convolution, groups: int) -> Buffer:
    """In panels, as one matrix for each of `groups`."""
    if step.packed:
        return step.packed
    shape = groups, step.filters.shape[0] // groups, product(step.filters.shape[1:])
    return pack_at_run_time(views.permute(views.reshape(views.move_axis(step.filters, 1, -1), shape), (0, 2, 1)))


def _padded_image(step: Convolution, channels: Index) -> Buffer:
    """Channels last, with zeros wherever a window reaches past the image, and up to `channels`."""
    window, (batch, own_channels, *sizes) = step.window, step.image.shape
    reach = [end + 1 for end in window.source([size - 1 for size in step.area], [size - 1 for size in window.size])]
    image = views.move_axis(step.image, 1, -1)
    if not any(window.before) and all(map(at_most, reach, sizes)) and channels == own_channels:
        return image
    sizes = [end + before for end, before in zip(reach, window.before, strict=True)]
    return views.pad(image, (0, *window.before, 0), (batch, *sizes, channels))


def _rounded_image(step: Convolution) -> Buffer:
    channels, before = step.image.shape[1], [example(count) for count in step.window.before]
    image = _padded_image(step, channels + channels % 2)
    key = "bfloat16 image", step.image, image.shape, *step.window.before
    rounded = shared(key, lambda: bfloat16_operand(image))

    def decode(held: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        """What no window reaches is not held, and comes back as NaN."""
        padded = held.float().movedim(-1, 1)
        axes = reversed(list(zip((0, *before), shape[1:], padded.shape[1:], strict=True)))
        cuts = [cut for start, size, whole in axes for cut in (-start, start + size - whole)]
        return pad(padded, cuts, value=math.nan)

    step.quantized_input = QuantizedInput(buffer=rounded, decode=decode, steps=bfloat16_steps, by_element=True)
    return rounded


def _expand(step: Convolution) -> Buffer:
    window, outputs = step.window, step.filters.shape[0] // step.groups
    if step.format is BFLOAT16_PAIRS:
        image = _rounded_image(step)
    else:
        dense_axes = 1 if product(window.size) == 1 else step.image.rank - 1
        image = operand(_padded_image(step, step.image.shape[1]), dense_axes)
    batch, *sizes, channels = image.shape
    group_channels, words = channels // step.groups, channels // elements_per_word(image)
    distances = [product((*sizes[axis + 1 :], words, window.dilation[axis])) for axis in range(len(sizes))]
    taps, depth = list(zip(window.size, distances, strict=True)), words // step.groups
    if distances[-1] == depth:  # Neighbouring taps are neighbours in memory, and read as one longer run.
        depth *= taps.pop()[0]
    pixels = batch, *step.area
    grid = step.groups, step.pixels, outputs

    def first_tap(group: Index, pixel: Index) -> tuple[Index, ...]:
        item, *position = unflatten(pixel, pixels)
        return item, *(at * stride for at, stride in zip(position, window.stride, strict=True)), group * group_channels

    result = multiply(
        grid=grid,
        depth=depth,
        left=pointer(grid[:2], image, first_tap),
        right=matrix_pointer(step.groups, packed_filters(step, step.groups)),
        weight=step.weight,
        shape=(*pixels, step.filters.shape[0]),
        place=lambda group, pixel, column: (*unflatten(pixel, pixels), group * outputs + column),
        taps=taps,
        kind="convolution",
        side_by_side=step.groups > 1 and example(step.pixels) > example(step.filters.shape[0]),
    )
    return views.move_axis(result, -1, 1)


DRIVER = Driver(Convolution, _expand, lambda step: fit_float32(step.image, step.filters))
