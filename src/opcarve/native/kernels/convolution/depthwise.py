"""The driver for float convolutions over one or two axes that are depthwise, or in small groups (depthwise.h)."""

import dataclasses
from collections.abc import Mapping

from opcarve.native import headers
from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute
from opcarve.native.ir.index import Index, ceil_divide, product
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.offsets import unflatten
from opcarve.native.ir.steps import Convolution
from opcarve.native.kernels.convolution.direct import as_one_row, axis_fields, packed_filters, without_padding
from opcarve.native.kernels.driver import (
    FLOATS_PER_64_BITS,
    Driver,
    fit_float32,
    launch,
    matrix_pointer,
    operand,
    padded,
)
from opcarve.native.kernels.formats.narrow_groups import NarrowGroups
from opcarve.native.kernels.formats.panels import loader_of

_CONSTANTS = headers.constants("depthwise.h")


def _as_2d(step: Convolution) -> Convolution:
    """Return a convolution over one axis as a convolution over an image of one row."""
    image, filters = (views.reshape(x, (*x.shape[:2], 1, x.shape[2])) for x in (step.image, step.filters))
    return dataclasses.replace(step, image=image, filters=filters, window=as_one_row(step.window), area=(1, *step.area))


def _float32_filters(step: Convolution) -> Buffer:
    """Return the filters as float32 panels. Others are widened first, since they are few and every pixel reads them."""
    stored = packed_filters(step, 1)
    stored_as = step.format
    if stored_as is None or not loader_of(step.weight):
        return stored
    shape = 1, ceil_divide(step.filters.shape[0], PANEL), product(step.window.size), PANEL
    panels = compute(shape, lambda _, panel, tap, lane: stored_as.element(stored, panel * PANEL + lane, tap))
    return operand(panels, dense_axes=3)


def table_floats(axes: Mapping[str, Index]) -> Index:
    """Return the scratch that the indirection table takes, given the job's `down` and `across` fields."""
    pixels = axes["across.output"] + _CONSTANTS["OC_DEPTHWISE_PIXELS"]
    line = pixels * axes["across.stride"] + axes["across.taps"] * axes["across.dilation"]
    return FLOATS_PER_64_BITS * axes["down.taps"] * line


def _expand(step: Convolution) -> Buffer:
    if len(step.area) == 1:
        return views.reshape(_expand(_as_2d(step)), step.shape())
    window = step.window
    channels, members, *_ = step.filters.shape
    unpadded, before = without_padding(step.image, window)
    batch, input_channels, height, width = unpadded.shape
    multiplier = channels // input_channels
    channels_last = compute(
        (batch, height, width, channels), lambda item, y, x, channel: unpadded[item, channel // multiplier, y, x]
    )
    image = operand(channels_last, dense_axes=3)
    pixels = batch, *step.area
    axes = axis_fields(
        input=(height, width),
        output=step.area,
        taps=window.size,
        stride=window.stride,
        before=before,
        dilation=window.dilation,
    )
    zeros = padded(channels)
    tile = _CONSTANTS["OC_DEPTHWISE_TILE"] + _CONSTANTS["OC_DEPTHWISE_PIXELS"] * padded(channels)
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
        scratch=zeros + tile + table_floats(axes),
        flops=2 * step.pixels * channels * members * product(window.size),
    )
    return views.move_axis(result, -1, 1)


def _suits(step: Convolution) -> bool:
    return isinstance(step.format, NarrowGroups) or (step.is_depthwise and fit_float32(step.image, step.filters))


DRIVER = Driver(Convolution, _expand, _suits)
