"""Convolutions over one or two axes in which each output reads one input channel, or the few of a narrow group."""

import dataclasses

from opcarve.native import headers
from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute
from opcarve.native.ir.index import ceil_divide, product, unflatten
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.steps import Convolution, Window
from opcarve.native.kernels.convolution.direct import by_axis, packed_filters, without_padding
from opcarve.native.kernels.driver import Driver, fit_float32, launch, matrix_pointer, operand, padded
from opcarve.native.kernels.formats.narrow_groups import NarrowGroups
from opcarve.native.kernels.formats.panels import loader_of

_C = headers.constants("depthwise.h")


def _as_one_row(step: Convolution) -> Convolution:
    window = step.window
    image, filters = (views.reshape(each, (*each.shape[:2], 1, each.shape[2])) for each in (step.image, step.filters))
    flat = Window([1, *window.size], [1, *window.stride], [0, *window.before], [1, *window.dilation])
    return dataclasses.replace(step, image=image, filters=filters, window=flat, area=(1, *step.area))


def _float32_filters(step: Convolution) -> Buffer:
    """They are few and each is read for every pixel, so narrow ones are widened first."""
    stored, stored_as = packed_filters(step, 1), step.format
    if stored_as is None or not loader_of(step.weight):
        return stored
    shape = 1, ceil_divide(step.filters.shape[0], PANEL), product(step.window.size), PANEL
    panels = compute(shape, lambda _, panel, tap, lane: stored_as.element(stored, panel * PANEL + lane, tap))
    return operand(panels, dense_axes=3)


def _expand(step: Convolution) -> Buffer:
    if len(step.area) == 1:
        return views.reshape(_expand(_as_one_row(step)), step.shape())
    window, (channels, members, *_) = step.window, step.filters.shape
    x, before = without_padding(step.image, window)
    batch, inputs, height, width = x.shape
    image = operand(
        compute((batch, height, width, channels), lambda n, h, w, c: x[n, c // (channels // inputs), h, w]), 3
    )
    pixels = batch, *step.area
    axes = by_axis(
        input=(height, width),
        output=step.area,
        taps=window.size,
        stride=window.stride,
        before=before,
        dilation=window.dilation,
    )
    zeros = padded(channels)
    tile = _C["OC_DEPTHWISE_TILE"] + _C["OC_PIXELS"] * padded(channels)
    line = (step.area[1] + _C["OC_PIXELS"]) * window.stride[1] + window.size[1] * window.dilation[1]
    pointers = 2 * window.size[0] * line  # Each takes the room of two floats.
    result = launch(
        "depthwise",
        grid=(1, step.pixels, channels),
        shape=(*pixels, channels),
        place=lambda _, pixel, channel: (*unflatten(pixel, pixels), channel),
        job={
            "members": members,
            "image": matrix_pointer(batch, image),
            "filters": matrix_pointer(1, _float32_filters(step)),
            **axes,
        },
        scratch=zeros + tile + pointers,
        flops=2 * step.pixels * channels * members * product(window.size),
    )
    return views.move_axis(result, -1, 1)


def _suits(step: Convolution) -> bool:
    return isinstance(step.format, NarrowGroups) or (step.is_depthwise and fit_float32(step.image, step.filters))


DRIVER = Driver(Convolution, _expand, _suits)
