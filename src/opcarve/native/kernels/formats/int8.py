"""8-bit weights with one scale for each column."""

import torch
from torch.nn.functional import pad

from opcarve.native import headers
from opcarve.native.ir import dtypes
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import Index
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.steps import Embedding, MatMul
from opcarve.native.ir.values import Value, apply, count
from opcarve.native.ir.weights import Format, Weight
from opcarve.native.kernels.formats.panels import in_panels

SMALLEST = 4096
"""Weights with fewer elements than this stay float32: they cost little, and are often the sensitive ones."""
DEEPEST = 2**31 // (255 * 127)
"""A longer sum could overflow 32 bits."""
_BLOCK_COLUMNS = headers.constants("matmul_int8.h")["OC_INT8_BLOCK_COLUMNS"]


def words_for(depth: int) -> int:
    """A word holds four bytes, and the words of a row fill whole panels."""
    return -(-depth // (4 * PANEL)) * PANEL


def can_be_quantised(weight: Weight) -> bool:
    """Whether it is one matrix of floats, large enough to matter, that only products and embeddings read."""
    tensor = weight.tensor
    if dtypes.computed_in(tensor.dtype) != torch.float32 or len(tensor) != 1 or tensor.numel() < SMALLEST:
        return False
    return weight.depth >= PANEL and all(isinstance(s, MatMul | Embedding) for s in weight.readers)


def not_finite(weight: Weight) -> str | None:
    return None if weight.is_finite else "it holds a NaN or an infinity"


def _rounded(rows: torch.Tensor, sizes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows in int8, and the scale of each, which is chosen to bring the largest of its `sizes` to 127."""
    scales = sizes.amax(1, keepdim=True) / 127
    levels = rows / torch.where(scales > 0, scales, 1)
    return levels.round_().clamp_(-127, 127).to(torch.int8), scales


class Int8Rows(Format):
    """For a table that is only gathered from: each row is the four bytes of its scale, and then its levels."""

    name = "int8-rows"
    dtype = torch.uint8

    def suits(self, weight: Weight) -> bool:
        return can_be_quantised(weight) and all(isinstance(step, Embedding) for step in weight.readers)

    def obstacle(self, weight: Weight) -> str | None:
        return not_finite(weight)

    def shape(self, weight: Weight) -> tuple[int, ...]:
        return weight.columns, 4 + weight.depth

    def _quantised(self, weight: Weight) -> tuple[torch.Tensor, torch.Tensor]:
        rows = weight.tensor[0].float()
        return _rounded(rows, rows.abs())

    def rounded(self, weight: Weight) -> torch.Tensor:
        levels, scales = self._quantised(weight)
        return (levels * scales).unsqueeze(0)

    def pack(self, weight: Weight) -> torch.Tensor:
        levels, scales = self._quantised(weight)
        return torch.cat([scales.view(torch.uint8), levels.view(torch.uint8)], 1).unsqueeze(0)

    def element(self, stored: Buffer, column: Index, step: Index) -> Value:
        scale = count(0)
        for byte in range(4):
            scale += stored[0, column, byte].to(torch.int64) * 256**byte
        return stored[0, column, 4 + step].to(torch.int8).to(torch.float32) * apply("float_of", scale)


class Int8Panels(Format):
    """As matmul_int8.h reads them: a panel is its scales, its sums, and then words of four weights.

    x86 adds each two neighbouring products in 16 bits. So a column's scale also leaves room for the sum of each two
    such weights: once rounded it is at most 128 in size, and 128 × 255 fits.
    """

    name = "int8"
    dtype = torch.int32

    def suits(self, weight: Weight) -> bool:
        return can_be_quantised(weight) and weight.depth <= DEEPEST

    def obstacle(self, weight: Weight) -> str | None:
        return not_finite(weight)

    def shape(self, weight: Weight) -> tuple[int, ...]:
        return -(-weight.columns // _BLOCK_COLUMNS) * _BLOCK_COLUMNS // PANEL, 2 + words_for(weight.depth), PANEL

    def _quantised(self, weight: Weight) -> tuple[torch.Tensor, torch.Tensor]:
        """The levels as [columns, runs of 64, byte of the word, word]. quantize.h leaves a row in that order."""
        rows = torch.unflatten(pad(weight.tensor[0].float(), (0, -weight.depth % (4 * PANEL))), 1, (-1, 4, PANEL))
        first, second = rows[:, :, ::2], rows[:, :, 1::2]
        sizes = (first + second).abs().maximum(first.abs()).maximum(second.abs())
        levels, scales = _rounded(rows.flatten(1), sizes.flatten(1))
        return levels.view(rows.shape), scales

    def rounded(self, weight: Weight) -> torch.Tensor:
        levels, scales = self._quantised(weight)
        return (levels.flatten(1) * scales)[None, :, : weight.depth]

    def pack(self, weight: Weight) -> torch.Tensor:
        by_byte, scales = self._quantised(weight)
        levels = by_byte.mT.flatten(1)
        sums = levels.sum(1, keepdim=True, dtype=torch.int32)
        words = torch.cat([each.view(torch.int32) for each in (scales, sums, levels)], 1)
        return in_panels(words, _BLOCK_COLUMNS).unsqueeze(0)

    def element(self, stored: Buffer, column: Index, step: Index) -> Value:
        panel, lane = column // PANEL, column % PANEL
        word = stored[0, panel, 2 + step // (4 * PANEL) * PANEL + step % PANEL, lane]
        level = apply("shift_right", word, step // PANEL % 4 * 8).to(torch.int8)
        return level.to(torch.float32) * apply("float_of", stored[0, panel, 0, lane])
