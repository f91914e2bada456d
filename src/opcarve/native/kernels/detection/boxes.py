"""The drivers for non-maximum suppression and RoIAlign (boxes.h)."""

import torch

from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import origin
from opcarve.native.ir.index import Index, product
from opcarve.native.ir.lookups import lookup
from opcarve.native.ir.offsets import unflatten
from opcarve.native.ir.steps import RoiAlign, Suppression
from opcarve.native.kernels.driver import Driver, launch, matrix_pointer, operand, padded

_USUAL_SAMPLES = 2
"""The samples assumed along each side of a bin, for counting operations where the box decides their number."""


def _suppress(step: Suppression) -> Buffer:
    (count,) = step.shape()
    survives = launch(
        "suppress",
        grid=(1, 1, count),
        shape=(count,),
        place=lambda _, __, box: (box,),
        job={"threshold": float(step.threshold), "boxes": matrix_pointer(1, operand(step.boxes, dense_axes=2))},
        scratch=6 * padded(count),  # Four sides and the area of each kept box, and the result.
        flops=0,
        headers=["boxes.h"],
    )
    return views.convert(survives, torch.bool)


def _roi_align(step: RoiAlign) -> Buffer:
    images, channels, height, width = step.images.shape
    boxes = step.boxes.shape[0]
    samples_per_side = step.samples if step.samples > 0 else _USUAL_SAMPLES
    grid = boxes, product(step.bins), channels

    def image_of(box: Index) -> Index:
        return lookup(step.owners[box], images, False, origin())

    return launch(
        "roi_align",
        grid=grid,
        shape=step.shape(),
        place=lambda box, bin_, channel: (box, channel, *unflatten(bin_, step.bins)),
        job={
            "height": height,
            "width": width,
            "bins_across": step.bins[1],
            "samples": step.samples,
            "min_side": step.min_side,
            "image": matrix_pointer(boxes, operand(views.move_axis(step.images, 1, -1), dense_axes=3), image_of),
            "box": matrix_pointer(boxes, operand(step.boxes)),
        },
        scratch=padded(channels),
        flops=8 * product(grid) * samples_per_side**2,  # A multiply and an add for each of a sample's four pixels.
        headers=["boxes.h"],
    )


DRIVERS = Driver(Suppression, _suppress), Driver(RoiAlign, _roi_align)
