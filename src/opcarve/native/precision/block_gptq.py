"""GPTQ-style rounding for weights in blocks: each channel's codes make up for the errors of the channels before it.

The Hessian is that of the layer's own outputs, in the rotated basis. Only segments on its diagonal are kept, so time
grows with the weight's size and no faster, and a few thousand rows estimate them well.
"""

import math
from collections.abc import Iterator, Sequence

import torch

from opcarve.common.torch_private.mapped import linear
from opcarve.native.ir.weights import Weight
from opcarve.native.kernels.formats.blocks import TILE_COLUMNS, Quantised, block_scales
from opcarve.native.kernels.formats.rotation import BLOCK, Rotation
from opcarve.native.precision.gptq import error_feedback

_MAX_SEGMENT = 2048
_DAMPING = 0.01
"""The share of the Hessian's mean diagonal that is added to it, so that it can be factorised."""
_SHRINKAGE = 0.25
"""The fewer the rows, the less of what seems correlated really is. This times channels over rows is added too."""
_MAX_ROW_NORM = 4
"""A row counts for at most this many times the median's length. A first token can have a hundred times as much."""
_PART_ELEMENTS = 1 << 24
"""The columns that are rounded together have about this many elements."""
_RUN = 16
"""Within a block, so many channels are rounded one by one before their errors reach the rest in one product."""


def feedback_for(rows: Sequence[torch.Tensor], rotation: Rotation) -> list[torch.Tensor] | None:
    """Return each segment's error feedback from the rows that a weight multiplies, or None if they tell nothing."""
    norms = torch.cat([rotation.rotate_input(part).norm(dim=1) for part in rows])
    usable = norms.isfinite() & (norms > 0)
    if not usable.any():
        return None
    median = norms[usable].median()
    factors = (1 / (norms / _MAX_ROW_NORM).clamp(min=median)).where(usable, 0).split([len(part) for part in rows])
    channels = torch.empty(len(rotation.input_factors), len(norms))
    for part, factor, place in zip(rows, factors, channels.split([len(part) for part in rows], 1), strict=True):
        place.copy_((rotation.rotate_input(part) * factor[:, None]).nan_to_num_(0, 0, 0).T)
    blocks = len(channels) // BLOCK
    length = math.ceil(blocks / math.ceil(len(channels) / _MAX_SEGMENT)) * BLOCK
    feedback = []
    for segment in channels.split(length):
        hessian = linear(segment, segment)
        damping = _DAMPING + _SHRINKAGE * len(segment) / int(usable.sum())
        hessian.diagonal().add_(damping * hessian.diagonal().mean() + torch.finfo(torch.float32).tiny)
        feedback.append(error_feedback(hessian))
    return feedback


def _round_in_order(targets: torch.Tensor, feedback: torch.Tensor, zero_point: int) -> None:
    """Round [BLOCK, columns] in place. Each channel first loses its `feedback` times the codes before it."""
    for start in range(0, BLOCK, _RUN):
        run, within = targets[start : start + _RUN], feedback[start : start + _RUN, start : start + _RUN]
        run.addmm_(feedback[start : start + _RUN, :start], targets[:start], alpha=-1)
        by_column = run.T
        for channel, shares in zip(run, within, strict=True):  # The shares of this channel and later ones are 0.
            torch.clamp(
                torch.addmv(channel, by_column, shares, alpha=-1).round_(), -zero_point, zero_point - 1, out=channel
            )


def _round_segment(exact: torch.Tensor, feedback: torch.Tensor, zero_point: int) -> Iterator[Quantised]:
    """Yield each block of [columns, channels] in turn. Its scale suits what the earlier blocks have left for it."""
    remainders = exact.T.contiguous()  # As a block is rounded, its rows become its errors.
    for start in range(0, len(remainders), BLOCK):
        block, within = remainders[start : start + BLOCK], feedback[start : start + BLOCK, start : start + BLOCK]
        targets = torch.addmm(block, feedback[start : start + BLOCK, :start], remainders[:start])
        scales = block_scales(targets.T, zero_point)
        steps = scales.float().T
        codes = targets.addmm_(within, block).div_(torch.where(steps == 0, 1, steps))
        _round_in_order(codes, within, zero_point)
        block.addcmul_(codes, steps, value=-1)
        yield Quantised(scales=scales[:, None], codes=codes.add_(zero_point).byte().T[:, None])


def round_blocks_with_gptq(weight: Weight, feedback: Sequence[torch.Tensor], zero_point: int) -> Iterator[Quantised]:
    """Yield the codes of a weight, some columns at a time."""
    rotation = Rotation.of(weight)
    for part in weight.in_parts(_PART_ELEMENTS, TILE_COLUMNS):
        segments = rotation.rotate_weight(part[0].float()).split([len(matrix) for matrix in feedback], 1)
        blocks = [
            block
            for segment, matrix in zip(segments, feedback, strict=True)
            for block in _round_segment(segment, matrix, zero_point)
        ]
        scales, codes = [block.scales for block in blocks], [block.codes for block in blocks]
        yield Quantised(scales=torch.cat(scales, 1), codes=torch.cat(codes, 1))
