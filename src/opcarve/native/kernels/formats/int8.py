"""The formats of int8 weights with one symmetric scale for each column."""

import math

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

MIN_QUANTISED_ELEMENTS = 4096
"""Weights with fewer elements than this stay float32: they cost little, and are often the sensitive ones."""
_MAX_DEPTH = 2**31 // (255 * 127)
"""A longer sum could overflow 32 bits."""
_BLOCK_COLUMNS = headers.constants("matmul_int8.h")["OC_INT8_BLOCK_COLUMNS"]
_SCALE_BYTES = 4
_HEADER_LINES = 2
"""A panel begins with a line of scales and a line of sums."""


def words_for(depth: int) -> int:
    """Return how many words of four bytes hold a row of this depth, padded to a multiple of PANEL words."""
    return -(-depth // (4 * PANEL)) * PANEL


def can_be_quantised(weight: Weight) -> bool:
    """Return whether it is one matrix of floats, large enough to matter, that only products and embeddings read."""
    tensor = weight.tensor
    if dtypes.computed_in(tensor.dtype) != torch.float32 or len(tensor) != 1 or tensor.numel() < MIN_QUANTISED_ELEMENTS:
        return False
    return weight.depth >= PANEL and all(isinstance(step, MatMul | Embedding) for step in weight.readers)


def not_finite(weight: Weight) -> str | None:
    """Return the obstacle to quantising a weight that is not finite, or None."""
    return None if weight.is_finite else "it holds a NaN or an infinity"


def _quantise_rows(rows: torch.Tensor, magnitudes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the rows in int8, and the scale of each, which brings the largest of its `magnitudes` to 127."""
    scales = magnitudes.amax(1, keepdim=True) / 127
    codes = rows / torch.where(scales > 0, scales, 1)
    return codes.round_().clamp_(-127, 127).to(torch.int8), scales


class Int8Rows(Format):
    """Int8Rows stores a table that only embeddings read. A row is the bytes of its float32 scale, then its codes."""

    name = "int8-rows"
    dtype = torch.uint8

    def suits(self, weight: Weight) -> bool:
        return can_be_quantised(weight) and all(isinstance(step, Embedding) for step in weight.readers)

    def obstacle(self, weight: Weight) -> str | None:
        return not_finite(weight)

    def shape(self, weight: Weight) -> tuple[int, ...]:
        return weight.columns, _SCALE_BYTES + weight.depth

    def _quantised(self, weight: Weight) -> tuple[torch.Tensor, torch.Tensor]:
        rows = weight.tensor[0].float()
        return _quantise_rows(rows, rows.abs())

    def rounded(self, weight: Weight) -> torch.Tensor:
        codes, scales = self._quantised(weight)
        return (codes * scales).unsqueeze(0)

    def pack(self, weight: Weight) -> torch.Tensor:
        codes, scales = self._quantised(weight)
        return torch.cat([scales.view(torch.uint8), codes.view(torch.uint8)], 1).unsqueeze(0)

    def element(self, stored: Buffer, column: Index, step: Index) -> Value:
        scale = count(0)
        for byte in range(_SCALE_BYTES):
            scale += stored[0, column, byte].to(torch.int64) * 256**byte
        return stored[0, column, _SCALE_BYTES + step].to(torch.int8).to(torch.float32) * apply("float_of", scale)


class Int8RowsForLoops(Int8Rows):
    """Int8RowsForLoops is the same layout, for plain loops to multiply by too. The activations stay floats."""

    def suits(self, weight: Weight) -> bool:
        return can_be_quantised(weight)


class Int8Panels(Format):
    """Int8Panels is the layout of matmul_int8.h: a panel is its scales, its sums, and then words of four weights.

    x86 adds pairs of neighbouring products in 16 bits. So a column's scale also leaves room for the sum of a pair
    of weights: once rounded it is at most 128 in magnitude, and 128 × 255 fits.
    """

    name = "int8"
    dtype = torch.int32
    quantises_rows = True

    def suits(self, weight: Weight) -> bool:
        return can_be_quantised(weight) and weight.depth <= _MAX_DEPTH

    def obstacle(self, weight: Weight) -> str | None:
        return not_finite(weight)

    def shape(self, weight: Weight) -> tuple[int, ...]:
        panels = math.ceil(weight.columns / _BLOCK_COLUMNS) * _BLOCK_COLUMNS // PANEL
        return panels, _HEADER_LINES + words_for(weight.depth), PANEL

    def _quantised(self, weight: Weight) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the codes as [columns, runs of 64, byte, word], in which order quantize.h leaves a row, and scales."""
        rows = torch.unflatten(pad(weight.tensor[0].float(), (0, -weight.depth % (4 * PANEL))), 1, (-1, 4, PANEL))
        first, second = rows[:, :, ::2], rows[:, :, 1::2]
        magnitudes = (first + second).abs().maximum(first.abs()).maximum(second.abs())
        codes, scales = _quantise_rows(rows.flatten(1), magnitudes.flatten(1))
        return codes.view(rows.shape), scales

    def rounded(self, weight: Weight) -> torch.Tensor:
        codes, scales = self._quantised(weight)
        return (codes.flatten(1) * scales)[None, :, : weight.depth]

    def pack(self, weight: Weight) -> torch.Tensor:
        by_byte, scales = self._quantised(weight)
        codes = by_byte.mT.flatten(1)
        sums = codes.sum(1, keepdim=True, dtype=torch.int32)
        words = torch.cat([part.view(torch.int32) for part in (scales, sums, codes)], 1)
        return in_panels(words, _BLOCK_COLUMNS).unsqueeze(0)

    def element(self, stored: Buffer, column: Index, step: Index) -> Value:
        panel, lane = column // PANEL, column % PANEL
        word = stored[0, panel, _HEADER_LINES + step // (4 * PANEL) * PANEL + step % PANEL, lane]
        code = apply("shift_right", word, step // PANEL % 4 * 8).to(torch.int8)
        return code.to(torch.float32) * apply("float_of", stored[0, panel, 0, lane])

    def offered_without_simd(self) -> Format:
        return Int8RowsForLoops()
