"""This defines `torchvision::nms` and `roi_align`, since torchvision does not load beside torch's CPU wheel."""

import math

import torch
from torch.nn import functional as F


def _nms(boxes, scores, threshold):
    sides = torch.minimum(boxes[:, None, 2:], boxes[:, 2:]) - torch.maximum(boxes[:, None, :2], boxes[:, :2])
    common, areas = sides.clamp(min=0).prod(-1), (boxes[:, 2:] - boxes[:, :2]).prod(-1)
    overlaps, kept = (common / (areas[:, None] + areas - common)).double() > threshold, []
    for box in scores.argsort(descending=True, stable=True).tolist():
        if not overlaps[box, kept].any():
            kept.append(box)
    return torch.tensor(kept, dtype=torch.int64)


def _positions(start, end, bins, samples, aligned, pixels):
    """Return the samples along one side, for `grid_sample`, and which of them count."""
    side = end - start if aligned else max(end - start, 1)
    count = bins * max(samples if samples > 0 else math.ceil(side / bins), 1)
    at = start + (torch.arange(count) + 0.5) * side / count
    return 2 * at / (pixels - 1) - 1, (at >= -1) & (at <= pixels) & (samples > 0 or side > 0)


def _roi_align(images, boxes, scale, height, width, samples, aligned):
    pooled = images.new_zeros(len(boxes), images.shape[1], height, width)
    for index, box in enumerate(boxes):
        left, top, right, bottom = (box[1:] * scale - (0.5 if aligned else 0)).tolist()
        y, rows = _positions(top, bottom, height, samples, aligned, images.shape[2])
        x, columns = _positions(left, right, width, samples, aligned, images.shape[3])
        grid = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1).to(images.dtype)
        values = F.grid_sample(images[int(box[0])][None], grid[None], padding_mode="border", align_corners=True)
        pooled[index] = F.adaptive_avg_pool2d(values * (rows[:, None] & columns), (height, width))
    return pooled


if not hasattr(torch.ops.torchvision, "nms"):
    _library = torch.library.Library("torchvision", "FRAGMENT")
    _library.define("nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    _library.define(
        "roi_align(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width, "
        "int sampling_ratio, bool aligned) -> Tensor"
    )
    _library.impl("nms", _nms, "CPU")
    _library.impl("roi_align", _roi_align, "CPU")

    @torch.library.register_fake("torchvision::nms")
    def _(boxes, *_):
        # As in torchvision, this size starts at 2.
        return boxes.new_empty(torch.library.get_ctx().create_unbacked_symint(), dtype=torch.int64)

    @torch.library.register_fake("torchvision::roi_align")
    def _(images, boxes, _scale, height, width, *_):
        return images.new_empty(boxes.shape[0], images.shape[1], height, width)


nms, roi_align = torch.ops.torchvision.nms, torch.ops.torchvision.roi_align
