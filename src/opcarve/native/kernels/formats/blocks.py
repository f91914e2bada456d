"""The format of 4 to 8 bits, in rotated blocks of 64 that each have their own scale (block_tiles.h).

In the basis of rotation.py a weight is `scale * (code - 2**(bits - 1))`. Its code runs from 0 to 2**bits - 1, and its
block's scale is a bfloat16 of either sign, which adds a quarter of a bit to every weight.
"""

import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch.nn.functional import pad

from opcarve.native import headers
from opcarve.native.ir.index import Index, minimum
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.values import Value, apply, branch, count, ordered, reduce
from opcarve.native.ir.weights import Format, Weight
from opcarve.native.kernels.formats.int8 import can_be_quantised, not_finite
from opcarve.native.kernels.formats.panels import in_panels
from opcarve.native.kernels.formats.rotation import BLOCK, Rotation, blocks_in, rotated_channels

_COLUMNS = headers.constants("block_tiles.h")["OC_BLOCKS_COLUMNS"]
SEARCH_BATCH = 1 << 17
"""The number of elements whose scales are searched together, few enough to stay in the L2 cache."""
_EXTRA_CODES = (-0.5, 0, 0.5, 1, 1.5)
"""The search tries scales that would need this many more codes to reach a block's extreme. A smaller one clips it."""
_MAX_WEIGHT = 1e25
"""Rotated, and multiplied by a block of bytes, a larger weight could pass float32's range."""


@dataclass(frozen=True, kw_only=True)
class Quantised:
    """A Quantised holds a weight's blocks before they are packed."""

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


def quantise_blocks(blocks: torch.Tensor, zero_point: int) -> Quantised:
    """Round blocks, which lie along the last axis, to codes and the scale that suits each best."""
    # There is one more code below zero than above it, so each block's extreme is turned to that side.
    least, most = blocks.amin(-1, keepdim=True), blocks.amax(-1, keepdim=True)
    units = -torch.where(most > -least, most, least)
    normalised = blocks / torch.where(units == 0, 1, units)
    scales = (units * _searched_scales(normalised, zero_point)).bfloat16()
    return Quantised(scales=scales, codes=(_signed_codes(blocks, scales.float(), zero_point) + zero_point).byte())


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
        self._quantised: WeakKeyDictionary[Weight, Quantised] = WeakKeyDictionary()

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
        panels = math.ceil(weight.columns / _COLUMNS) * _COLUMNS // PANEL
        return self.first_panel_line(weight) + panels * self.panel_lines(weight), PANEL

    def _quantise(self, weight: Weight) -> Quantised:
        if weight not in self._quantised:
            rotation = Rotation.of(weight)
            parts = [
                quantise_blocks(rotation.rotate_weight(rows.float()).view(len(rows), -1, BLOCK), self.zero_point)
                for rows in weight.tensor[0].split(max(1, SEARCH_BATCH // weight.depth))
            ]
            scales, codes = torch.cat([part.scales for part in parts]), torch.cat([part.codes for part in parts])
            self._quantised[weight] = Quantised(scales=scales, codes=codes)
        return self._quantised[weight]

    def rounded(self, weight: Weight) -> torch.Tensor:
        quantised = self._quantise(weight)
        rotated = quantised.codes.float().sub_(self.zero_point).mul_(quantised.scales)
        return Rotation.of(weight).restore_weight(rotated.flatten(1)).unsqueeze(0)

    def _code_words(self, codes: torch.Tensor) -> torch.Tensor:
        """Pack [columns, blocks, BLOCK] codes into [columns, blocks, 2 * bits] words."""
        by_byte = codes.unflatten(-1, (4, PANEL))
        lines = torch.zeros(*codes.shape[:2], 2 * self.bits, 4, dtype=torch.uint8)
        for word in range(PANEL):
            line, shift = divmod(word * self.bits, 8)
            lines[:, :, line] |= by_byte[..., word] << shift
            if shift + self.bits > 8:
                lines[:, :, line + 1] |= by_byte[..., word] >> (8 - shift)
        return lines.view(torch.int32).squeeze(-1)

    def pack(self, weight: Weight) -> torch.Tensor:
        quantised = self._quantise(weight)
        odd = blocks_in(weight.depth) % 2  # Blocks go in pairs.
        codes = pad(self._code_words(quantised.codes), (0, 0, 0, odd)).view(weight.columns, -1, 4 * self.bits)
        scales = pad(quantised.scales.flatten(1), (0, odd)).view(weight.columns, -1, 2).flip(-1).view(torch.int32)
        columns = torch.cat([scales, codes], -1).flatten(1)[:, : self.panel_lines(weight)]
        factors = Rotation.of(weight).input_factors.view(torch.int32).view(-1, PANEL)
        return torch.cat([factors, in_panels(columns, _COLUMNS).flatten(0, 1)]).unsqueeze(0)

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
