"""The driver for any float convolution, as a matrix product over the padded image (matmul.h).

It also holds what the other convolution drivers share.
"""

import math
from collections.abc import Sequence

import torch
from torch.nn.functional import pad

from opcarve.native import headers
from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import shared
from opcarve.native.ir.index import Index, at_most, example, product
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.offsets import unflatten
from opcarve.native.ir.steps import Convolution, QuantizedInput, Window
from opcarve.native.kernels.driver import Driver, fit_float32, matrix_pointer, operand, pointer
from opcarve.native.kernels.formats.bfloat16_pairs import BFLOAT16_PAIRS
from opcarve.native.kernels.matmul.bfloat16 import bfloat16_operand, bfloat16_steps, elements_per_word
from opcarve.native.kernels.matmul.matmul_float import multiply, pack_at_run_time

_PASS_DEPTH = headers.constants("matmul.h")["OC_BLOCK_DEPTH"]


def without_padding(x: Buffer, window: Window) -> tuple[Buffer, Sequence[Index]]:
    """Return the image inside an explicit zero padding, and all the padding before it, the window's included.

    This is for a driver that pads as it reads. An image that has no such padding is returned as it is.
    """
    if not x.zero_padding:
        return x, window.before
    inner, offsets = x.zero_padding
    pads_only_space = inner.shape[:2] == x.shape[:2]
    axes = zip(offsets, inner.shape, x.shape, strict=True)
    if pads_only_space and all(at_most(0, offset) and at_most(offset + size, outer) for offset, size, outer in axes):
        return inner, [before + offset for before, offset in zip(window.before, offsets[2:], strict=True)]
    return x, window.before


def as_one_row(window: Window) -> Window:
    """Return a window over one axis as a window over an image of one row."""
    return Window([1, *window.size], [1, *window.stride], [0, *window.before], [1, *window.dilation])


def extent_read(window: Window, area: Sequence[Index]) -> list[Index]:
    """Return, for each axis, one past the last position of the image that a result of this area reads."""
    last_outputs = [size - 1 for size in area]
    last_taps = [size - 1 for size in window.size]
    return [position + 1 for position in window.source(last_outputs, last_taps)]


def axis_fields(**pairs: Sequence[Index]) -> dict[str, Index]:
    """Return the `down` and `across` fields of a job, from a pair of values for each member of `oc_window_axis`."""
    return {
        f"{axis_name}.{member}": pair[axis]
        for axis, axis_name in enumerate(("down", "across"))
        for member, pair in pairs.items()
    }


def packed_filters(step: Convolution, groups: int) -> Buffer:
    """Return the filters in panels, as one matrix for each of `groups`. Filters that are not a weight are packed."""
    if step.packed:
        return step.packed
    shape = groups, step.filters.shape[0] // groups, product(step.filters.shape[1:])
    matrices = views.reshape(views.move_axis(step.filters, 1, -1), shape)
    return pack_at_run_time(views.permute(matrices, (0, 2, 1)))


def _padded_image(step: Convolution, channels: Index) -> Buffer:
    """Return the image channels last, with zeros wherever a window reaches past it, and up to `channels`."""
    window = step.window
    batch, image_channels, *sizes = step.image.shape
    extents = extent_read(window, step.area)
    image = views.move_axis(step.image, 1, -1)
    if not any(window.before) and all(map(at_most, extents, sizes)) and channels == image_channels:
        return image
    padded_sizes = [extent + before for extent, before in zip(extents, window.before, strict=True)]
    return views.pad(image, (0, *window.before, 0), (batch, *padded_sizes, channels))


def _bfloat16_image(step: Convolution) -> Buffer:
    """Return the padded image in bfloat16, with an even number of channels, and tell verification where it lies."""
    channels = step.image.shape[1]
    before = [example(count) for count in step.window.before]
    image = _padded_image(step, channels + channels % 2)
    key = "bfloat16 image", step.image, image.shape, *step.window.before
    rounded = shared(key, lambda: bfloat16_operand(image))

    def decode(stored: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        """Cut the padding off again. Pixels that no window reaches were not stored, and come back as NaN."""
        padded = stored.float().movedim(-1, 1)
        axes = list(zip((0, *before), shape[1:], padded.shape[1:], strict=True))
        amounts: list[int] = []
        for start, size, padded_size in reversed(axes):
            amounts += -start, start + size - padded_size
        return pad(padded, amounts, value=math.nan)

    step.quantized_input = QuantizedInput(buffer=rounded, decode=decode, steps=bfloat16_steps, by_element=True)
    return rounded


def _has_narrow_groups(step: Convolution) -> bool:
    """Return whether a group is one panel, and is shallow enough for one chain of roundings."""
    outputs, *filter_shape = step.filters.shape
    return step.groups > 1 and at_most(outputs, step.groups * PANEL) and at_most(product(filter_shape), _PASS_DEPTH)


def _expand(step: Convolution) -> Buffer:
    window = step.window
    if step.format is BFLOAT16_PAIRS:
        image = _bfloat16_image(step)
    else:
        dense_axes = 1 if product(window.size) == 1 else step.image.rank - 1
        image = operand(_padded_image(step, step.image.shape[1]), dense_axes)
    batch, *sizes, channels = image.shape
    group_channels = channels // step.groups
    group_outputs = step.filters.shape[0] // step.groups

    pixel_words = channels // elements_per_word(image)
    distances = [product((*sizes[axis + 1 :], pixel_words, window.dilation[axis])) for axis in range(len(sizes))]
    taps = list(zip(window.size, distances, strict=True))
    depth = pixel_words // step.groups
    if distances[-1] == depth:  # Neighbouring taps are neighbours in memory, and are read as one longer run.
        innermost_taps, _ = taps.pop()
        depth *= innermost_taps

    pixels = batch, *step.area
    grid = step.groups, step.pixels, group_outputs

    def first_tap(group: Index, pixel: Index) -> tuple[Index, ...]:
        item, *position = unflatten(pixel, pixels)
        corner = (output * stride for output, stride in zip(position, window.stride, strict=True))
        return item, *corner, group * group_channels

    result = multiply(
        grid=grid,
        depth=depth,
        left=pointer(grid[:2], image, first_tap),
        right=matrix_pointer(step.groups, packed_filters(step, step.groups)),
        weight=step.weight,
        shape=(*pixels, step.filters.shape[0]),
        place=lambda group, pixel, column: (*unflatten(pixel, pixels), group * group_outputs + column),
        taps=taps,
        kind="convolution",
        interleaved_batches=step.groups > 1 and example(step.pixels) > example(step.filters.shape[0]),
        are_narrow_groups=_has_narrow_groups(step),
    )
    return views.move_axis(result, -1, 1)


DRIVER = Driver(Convolution, _expand, lambda step: fit_float32(step.image, step.filters))
