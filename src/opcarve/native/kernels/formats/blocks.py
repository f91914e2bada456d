"""The format of 4 to 8 bits, in rotated blocks of 64 that each have their own scale (block_tiles.h).

In the basis of rotation.py a weight is `scale * (code - 2**(bits - 1))`. Its code runs from 0 to 2**bits - 1, and its
block's scale is a bfloat16 of either sign, which adds a quarter of a bit to every weight.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from opcarve.native import headers
from opcarve.native.ir.index import Index, minimum
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.values import Value, apply, branch, count, ordered, reduce
from opcarve.native.ir.weights import PART_ELEMENTS, Format, Weight
from opcarve.native.kernels.formats.int8 import can_be_quantised, not_finite
from opcarve.native.kernels.formats.panels import in_panels
from opcarve.native.kernels.formats.rotation import BLOCK, Rotation, blocks_in, rotated_channels

TILE_COLUMNS = headers.constants("block_tiles.h")["OC_BLOCKS_COLUMNS"]
_EXTRA_CODES = (-0.5, 0, 0.5, 1, 1.5)
"""The search tries scales that would need this many more codes to reach a block's extreme. A smaller one clips it."""
_MAX_SEARCHED_CODES = 64
"""With more codes than this, clipping gains too little to repay a search."""
_MAX_WEIGHT = 1e25
"""Rotated, and multiplied by a block of bytes, a larger weight could pass float32's range."""


@dataclass(frozen=True, kw_only=True)
class Quantised:
    """A Quantised holds the blocks of some of a weight's columns before they are packed."""

    scales: torch.Tensor
    """The scales as [columns, blocks, 1], in bfloat16."""
    codes: torch.Tensor
    """The codes as [columns, blocks, BLOCK], in uint8."""


def _signed_codes(blocks: torch.Tensor, scales: torch.Tensor, zero_point: int) -> torch.Tensor:
    return (blocks / torch.where(scales == 0, 1, scales)).round_().clamp_(-zero_point, zero_point - 1)


def _searched_scales(blocks: torch.Tensor, zero_point: int) -> torch.Tensor:
    """Return the best scale of each block. Each trial rounds the block, and then refits its scale by least squares."""
    best_scales = torch.full((*blocks.shape[:-1], 1), 1 / zero_point)
    best_fit = torch.zeros_like(best_scales)
    for extra in _EXTRA_CODES:
        steps = (blocks * (zero_point + extra)).round_().clamp_(-zero_point, zero_point - 1)
        correlation = torch.linalg.vecdot(steps, blocks).unsqueeze(-1)
        scales = correlation / torch.linalg.vecdot(steps, steps).unsqueeze(-1).clamp_(min=1)
        fit = scales * correlation
        best_scales, best_fit = torch.where(fit > best_fit, scales, best_scales), torch.maximum(fit, best_fit)
    return best_scales


def block_scales(blocks: torch.Tensor, zero_point: int) -> torch.Tensor:
    """Return the scale that suits each block best, in bfloat16. The blocks lie along the last axis."""
    # There is one more code below zero than above it, so each block's extreme is turned to that side.
    least, most = blocks.amin(-1, keepdim=True), blocks.amax(-1, keepdim=True)
    units = -torch.where(most > -least, most, least)
    if 2 * zero_point > _MAX_SEARCHED_CODES:
        return (units / zero_point).bfloat16()
    return (units * _searched_scales(blocks / torch.where(units == 0, 1, units), zero_point)).bfloat16()


def quantise_blocks(blocks: torch.Tensor, zero_point: int) -> Quantised:
    """Round blocks, which lie along the last axis, to their nearest codes."""
    scales = block_scales(blocks, zero_point)
    return Quantised(scales=scales, codes=_signed_codes(blocks, scales.float(), zero_point).add_(zero_point).byte())


def _half_of(word: Value, high: Index) -> Value:
    """Return the bfloat16 in the low or the high half of a word, as a float32."""
    return apply("float_of", (apply("shift_right", word.to(torch.int64), 16 * high) & 0xFFFF) * 0x10000)


class Blocks(Format):
    """Blocks stores lines of PANEL words: first the input's factors, in bfloat16, and then one panel after another.

    In a panel, each pair of blocks has a line of scales, and then `2 * bits` lines for either block. Byte `b` of a
    column's words there holds the codes of the block's channels `16 * b` to `16 * b + 15`, bit after bit.
    """

    dtype = torch.int32

    def __init__(self, bits: int) -> None:
        self.bits, self.zero_point = bits, 2 ** (bits - 1)
        self.name = "int8-blocks" if bits == 8 else f"int{bits}"

    def suits(self, weight: Weight) -> bool:
        return can_be_quantised(weight) and weight.depth >= BLOCK // 2

    def obstacle(self, weight: Weight) -> str | None:
        if weight.is_finite and weight.max_abs > _MAX_WEIGHT:
            return f"it holds {weight.max_abs:g}, which is too large to quantise"
        return not_finite(weight)

    def first_panel_line(self, weight: Weight) -> int:
        """Return how many lines the input's factors take before the first panel."""
        return blocks_in(weight.depth) * BLOCK // (2 * PANEL)

    def panel_lines(self, weight: Weight) -> int:
        """Return how many lines one panel takes."""
        blocks = blocks_in(weight.depth)
        return math.ceil(blocks / 2) + blocks * 2 * self.bits

    def shape(self, weight: Weight) -> tuple[int, ...]:
        panels = math.ceil(weight.columns / TILE_COLUMNS) * TILE_COLUMNS // PANEL
        return self.first_panel_line(weight) + panels * self.panel_lines(weight), PANEL

    def _nearest(self, rows: torch.Tensor, rotation: Rotation) -> Quantised:
        """Round some columns, one to a row, to their nearest codes."""
        return quantise_blocks(rotation.rotate_weight(rows).view(len(rows), -1, BLOCK), self.zero_point)

    def _in_model_basis(self, rows: torch.Tensor, rotation: Rotation) -> torch.Tensor:
        return rotation.restore_weight(rows)

    def _nearest_parts(self, weight: Weight) -> Iterator[Quantised]:
        rotation = Rotation.of(weight)
        return (self._nearest(part[0].float(), rotation) for part in weight.in_parts(multiple=TILE_COLUMNS))

    def rounded(self, weight: Weight) -> torch.Tensor:
        is_packed = weight.packed is not None and weight.format is self
        rotation, result, start = Rotation.of(weight), torch.empty(1, weight.columns, weight.depth), 0
        for part in self._unpacked_parts(weight) if is_packed else self._nearest_parts(weight):
            rows = part.codes.float().sub_(self.zero_point).mul_(part.scales).flatten(1)[: weight.columns - start]
            result[0, start : start + len(rows)] = self._in_model_basis(rows, rotation)
            start += len(rows)
        return result

    def _code_words(self, codes: torch.Tensor) -> torch.Tensor:
        """Pack [columns, blocks, BLOCK] codes into [columns, blocks, 2 * bits] words."""
        by_word = torch.unflatten(codes, -1, (4, PANEL)).movedim(-1, 0).contiguous()
        lines = by_word.new_zeros(2 * self.bits, *by_word.shape[1:])
        for word in range(PANEL):
            line, shift = divmod(word * self.bits, 8)
            lines[line] |= by_word[word] << shift
            if shift + self.bits > 8:
                lines[line + 1] |= by_word[word] >> (8 - shift)
        return lines.view(torch.int32).squeeze(-1).movedim(0, -1)

    def _codes_in(self, words: torch.Tensor) -> torch.Tensor:
        """Undo `_code_words`."""
        lines = words.movedim(-1, 0).contiguous().view(torch.uint8).view(2 * self.bits, *words.shape[:2], 4)
        by_word = lines.new_empty(PANEL, *lines.shape[1:])
        for word in range(PANEL):
            line, shift = divmod(word * self.bits, 8)
            by_word[word] = lines[line] >> shift
            if shift + self.bits > 8:
                by_word[word] |= lines[line + 1] << (8 - shift)
        return by_word.bitwise_and_(2**self.bits - 1).movedim(0, -1).flatten(-2)

    def _panels_of(self, part: Quantised, lines: int) -> torch.Tensor:
        columns, blocks, _ = part.codes.shape
        odd = blocks % 2  # Blocks go in pairs.
        codes = pad(self._code_words(part.codes), (0, 0, 0, odd)).reshape(columns, -1, 4 * self.bits)
        scales = pad(part.scales.flatten(1), (0, odd)).reshape(columns, -1, 2).flip(-1).contiguous().view(torch.int32)
        return in_panels(torch.cat([scales, codes], -1).flatten(1)[:, :lines], TILE_COLUMNS)

    def _panels(self, packed: torch.Tensor, weight: Weight) -> torch.Tensor:
        """Return a view of a packed weight's panels."""
        return packed[0, self.first_panel_line(weight) :].view(-1, self.panel_lines(weight), PANEL)

    def pack_parts(self, weight: Weight, parts: Iterable[Quantised]) -> torch.Tensor:
        """Pack a weight from its codes. Every part but the last must have a multiple of TILE_COLUMNS columns."""
        packed = torch.empty(1, *self.shape(weight), dtype=self.dtype)
        packed[0, : self.first_panel_line(weight)] = Rotation.of(weight).input_factors.view(torch.int32).view(-1, PANEL)
        remaining = self._panels(packed, weight)
        for part in parts:
            panels = self._panels_of(part, self.panel_lines(weight))
            remaining[: len(panels)] = panels
            remaining = remaining[len(panels) :]
        assert not len(remaining)
        return packed

    def pack(self, weight: Weight) -> torch.Tensor:
        return self.pack_parts(weight, self._nearest_parts(weight))

    def _unpacked_parts(self, weight: Weight) -> Iterator[Quantised]:
        """Yield the codes that were packed, with those of the columns that pad the last panels."""
        assert weight.packed is not None
        blocks, pair_lines = blocks_in(weight.depth), 1 + 4 * self.bits
        for panels in self._panels(weight.packed, weight).split(max(1, PART_ELEMENTS // (PANEL * weight.depth))):
            columns = panels.mT.flatten(0, 1)
            pairs = pad(columns, (0, -columns.shape[1] % pair_lines)).reshape(len(columns), -1, pair_lines)
            scales = pairs[..., 0].flatten().contiguous().view(torch.bfloat16).view(len(columns), -1, 2).flip(-1)
            words = pairs[..., 1:].reshape(len(columns), -1, 2 * self.bits)
            yield Quantised(scales=scales.flatten(1)[:, :blocks, None], codes=self._codes_in(words[:, :blocks]))

    def rotated_element(self, weight: Weight, column: Index, channel: Index) -> Value:
        """Return the expression that reads an element in the rotated basis."""
        block = channel // BLOCK
        byte = channel // PANEL % 4
        first_bit = channel % PANEL * self.bits
        panel = self.first_panel_line(weight) + column // PANEL * self.panel_lines(weight)
        pair = panel + block // 2 * (1 + 4 * self.bits)

        def code_byte(line: Index) -> Value:
            word = weight.stored[0, pair + 1 + block % 2 * 2 * self.bits + line, column % PANEL]
            return apply("shift_right", word.to(torch.int64), 8 * byte) & 0xFF

        stream = code_byte(first_bit // 8)
        if 8 % self.bits:  # A code may straddle two lines.
            stream |= code_byte(minimum(first_bit // 8 + 1, 2 * self.bits - 1)) * 0x100
        code = apply("shift_right", stream, first_bit % 8) & (2**self.bits - 1)
        scale = _half_of(weight.stored[0, pair, column % PANEL], 1 - block % 2)
        steps: Value = (code - self.zero_point).to(torch.float32)
        return steps * scale

    def element_of(self, weight: Weight, column: Index, step: Index) -> Value:
        """Undo the rotation by summing over the element's whole block. Embeddings have a driver that is quicker."""

        def term(other: Index) -> Value:
            # An entry of the Hadamard matrix is -1 where its row and column share an odd number of bits.
            parity = count(other) & count(step % BLOCK)
            for distance in (4, 2, 1):
                parity = apply("xor", parity, apply("shift_right", parity, distance))
            sign = (1 - (parity & 1) * 2).to(torch.float32)
            return sign * self.rotated_element(weight, column, step // BLOCK * BLOCK + other)

        value = self.rotated_element(weight, column, step)
        if rotated := rotated_channels(weight):
            value = branch(ordered(rotated, step), value, reduce("add", [BLOCK], term))
        input_factor = _half_of(weight.stored[0, step // (2 * PANEL), step // 2 % PANEL], step % 2)
        return value * input_factor
