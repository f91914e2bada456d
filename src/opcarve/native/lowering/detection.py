"""Lowerings of torchvision's operators on boxes, which are rows of (left, top, right, bottom)."""

import torch

from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import Unsupported, compute, result_of
from opcarve.native.ir.data_sizes import require, require_equal
from opcarve.native.ir.index import Index
from opcarve.native.ir.steps import RoiAlign, Sort, Suppression
from opcarve.native.ir.values import apply, ordered, reduce
from opcarve.native.lowering.indexing import index
from opcarve.native.lowering.registry import lowers_foreign

MAX_BOX_SIDE = 2**16
"""The longest side, in pixels of the feature map. A box is sampled about once a pixel, so a wild one would hang."""


def _require_float32(*operands: Buffer) -> None:
    if any(operand.dtype != torch.float32 for operand in operands):
        raise Unsupported("only float32 is supported")


@lowers_foreign("torchvision::nms")
def nms(boxes: Buffer, scores: Buffer, threshold: float) -> Buffer:
    _require_float32(boxes)
    require_equal(boxes.shape[0], scores.count)
    order = result_of(Sort(scores, scores.count, descending=True))
    is_kept = result_of(Suppression(index(boxes, [order]), threshold))
    return index(order, [is_kept])


@lowers_foreign("torchvision::roi_align")
def roi_align(
    images: Buffer, boxes: Buffer, scale: float, height: Index, width: Index, samples: int, aligned: bool
) -> Buffer:
    """Each row of `boxes` has the number of its image, and then the box."""
    _require_float32(images, boxes)
    require(ordered(1, images.count) | ordered(boxes.count * images.shape[1], 0), "there are boxes and no pixels")
    corners = compute((boxes.shape[0], 4), lambda box, i: boxes[box, i + 1] * scale - (0.5 if aligned else 0.0))
    if samples <= 0:
        sides = compute((boxes.shape[0], 2), lambda box, i: apply("abs", corners[box, i + 2] - corners[box, i]))
        all_fit = reduce("minimum", sides.shape, lambda box, i: sides[box, i] <= MAX_BOX_SIDE)
        require(all_fit, f"a box is not finite, or its side is above {MAX_BOX_SIDE} pixels")
    image_numbers = views.convert(compute(boxes.shape[:1], lambda box: boxes[box, 0]), torch.int64)
    min_side = -torch.inf if aligned else 1.0
    return result_of(RoiAlign(images, corners, image_numbers, (height, width), samples=samples, min_side=min_side))
