"""GPTQ-style rounding for weights in blocks: each channel's codes make up for the errors of the channels before it.

The Hessian is that of the layer's own outputs, in the rotated basis. Only segments on its diagonal are kept, so time
grows with the weight's size and no faster, and a few thousand rows estimate them well.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from opcarve.common.torch_private.mapped import linear
from opcarve.native.ir.weights import Weight
from opcarve.native.kernels.formats.blocks import Quantised, block_scales
from opcarve.native.kernels.formats.rotation import BLOCK, Rotation, blocks_in
from opcarve.native.precision.gptq import error_feedback

_MAX_SEGMENT = 2048
_DAMPING = 0.01
"""The share of the Hessian's mean diagonal that is added to it, so that it can be factorised."""
_SHRINKAGE = 0.5
"""The fewer the rows, the less of what seems correlated really is. This times channels over rows is added too."""
_MAX_ROW_NORM = 4
"""A row counts for at most this many times the median's length. A first token can have a hundred times as much."""
_PART_COLUMNS = 2048
"""So many columns are rounded together, which spreads the cost of a step of Python over them."""
_RUN = 16
_STRETCH = 256
"""Errors reach later channels in products of growing size: within a run, a block and a stretch, and then beyond."""


def _segments(depth: int) -> list[tuple[int, int]]:
    """Return the first channel and the end of each segment. All have whole blocks, and about as many."""
    length = math.ceil(blocks_in(depth) / math.ceil(depth / _MAX_SEGMENT)) * BLOCK
    return [(start, start + length) for start in range(0, depth, length)]


def feedback_for(rows: Sequence[torch.Tensor], rotation: Rotation) -> list[torch.Tensor] | None:
    """Return each segment's error feedback from the rows that a weight multiplies, or None if they tell nothing."""
    norms = torch.cat([(part * rotation.input_factors[: rotation.depth]).norm(dim=1) for part in rows])
    usable = norms.isfinite() & (norms > 0)
    if not usable.any():
        return None
    factors = (1 / (norms / _MAX_ROW_NORM).clamp(min=norms[usable].median())).where(usable, 0)
    lengths = [len(part) for part in rows]
    feedback = []
    for start, stop in _segments(rotation.depth):
        segment = rotation.of_channels(start, stop)
        channels = torch.empty(len(segment.input_factors), len(norms))
        for part, factor, place in zip(rows, factors.split(lengths), channels.split(lengths, 1), strict=True):
            place.copy_(segment.rotate_input(part[:, start:stop]).mul_(factor[:, None]).nan_to_num_(0, 0, 0).T)
        hessian = linear(channels, channels)
        damping = _DAMPING + _SHRINKAGE * len(channels) / int(usable.sum())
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


def _round_segment(exact: torch.Tensor, feedback: torch.Tensor, zero_point: int) -> Quantised:
    """Round [columns, channels] block by block. A block's scale suits what the earlier blocks have left for it."""
    remainders = exact.T.contiguous()  # As a block is rounded, its rows become its errors.
    codes, scales = torch.empty_like(remainders, dtype=torch.uint8), []
    for first in range(0, len(remainders), _STRETCH):
        stretch = slice(first, first + _STRETCH)
        earlier = linear(feedback[stretch, :first], remainders[:first].T).add_(remainders[stretch])
        for start, targets in zip(itertools.count(first, BLOCK), earlier.split(BLOCK)):
            block = slice(start, start + BLOCK)
            targets.addmm_(feedback[block, first:start], remainders[first:start])
            scales.append(block_scales(targets.T, zero_point))
            steps = scales[-1].float().T
            targets.addmm_(feedback[block, block], remainders[block]).div_(torch.where(steps == 0, 1, steps))
            _round_in_order(targets, feedback[block, block], zero_point)
            remainders[block].addcmul_(targets, steps, value=-1)
            codes[block] = targets.add_(zero_point)
    return Quantised(scales=torch.stack(scales, 1), codes=codes.T.reshape(len(exact), -1, BLOCK))


def round_blocks_with_gptq(weight: Weight, feedback: Sequence[torch.Tensor], zero_point: int) -> Iterator[Quantised]:
    """Yield the codes of a weight, some columns at a time."""
    rotation = Rotation.of(weight)
    for columns in weight.tensor[0].split(_PART_COLUMNS):
        parts = []
        for (start, stop), matrix in zip(_segments(weight.depth), feedback, strict=True):
            exact = rotation.of_channels(start, stop).rotate_weight(columns[:, start:stop].float())
            parts.append(_round_segment(exact, matrix, zero_point))
        scales, codes = [part.scales for part in parts], [part.codes for part in parts]
        yield Quantised(scales=torch.cat(scales, 1), codes=torch.cat(codes, 1))
