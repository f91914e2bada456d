"""Weights of 4 to 8 bits, in blocks of 32 that each have their own range (matmul_blocks.h).

A weight is `unit * scale * (level - zero)`. Its `level` runs from 0 to 2**bits - 1. Its block has a `scale` and a
`zero` of a byte each, which adds half a bit to every weight, and its column has the float32 `unit`. The bits of `zero`
that a level lacks are its fraction.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch.nn.functional import pad

from opcarve.native import headers
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import Index, minimum
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.values import Value, apply
from opcarve.native.ir.weights import Format, Weight
from opcarve.native.kernels.formats.int8 import can_be_quantised, not_finite
from opcarve.native.kernels.formats.panels import in_panels

BLOCK = headers.constants("quantize_blocks.h")["OC_BLOCK"]
_COLUMNS = headers.constants("matmul_blocks.h")["OC_BLOCKS_MOST_COLUMNS"]
_AT_ONCE = 1 << 17
"""Elements that are searched together, few enough to stay in the second-level cache."""
_EXTRA_LEVELS = (-0.5, 0, 0.5, 1, 1.5)
"""A search starts from grids with this many more levels than there are. A finer one clips a block's extremes."""
_MOST_SEARCHED_BITS = 6
"""With more, rounding the scale and the zero to bytes moves the grid further than a search would."""


def blocks_in(depth: int) -> int:
    """They come in pairs, since a pair's scales and zeros fill a word."""
    return -(-depth // (2 * BLOCK)) * 2


@dataclass(frozen=True, kw_only=True)
class _Quantised:
    """Each field is [columns, blocks, BLOCK], or broadcasts to that."""

    units: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor
    levels: torch.Tensor


def _levels(blocks: torch.Tensor, step: torch.Tensor, low: torch.Tensor, top: int) -> torch.Tensor:
    return ((blocks - low) * torch.where(step > 0, 1 / step, 0)).round_().clamp_(0, top)


def _searched(blocks: torch.Tensor, importance: torch.Tensor, top: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each block's step and lowest value. From several grids: round, fit a line by least squares, and keep the best."""

    def mean(values: torch.Tensor) -> torch.Tensor:
        return torch.linalg.vecdot(values, shares).unsqueeze(-1)  # type: ignore[no-any-return]

    shares = importance / importance.sum(-1, keepdim=True)
    least, most = blocks.amin(-1, keepdim=True).clamp(max=0), blocks.amax(-1, keepdim=True).clamp(min=0)
    centre = mean(blocks)
    centred = blocks - centre
    best_step, best_low, best_fit = (most - least) / top, least, torch.full_like(least, -torch.inf)
    for extra in _EXTRA_LEVELS:
        grid = (most - least) / (top + extra)
        for clipped_below in {0, extra / 2, extra}:
            levels = _levels(blocks, grid, least + clipped_below * grid, top)
            level = mean(levels)
            levels -= level
            covariance = mean(levels * centred)
            step = covariance / mean(levels.square_())
            low, fit = centre - step * level, step * covariance  # The share of the variance that the line explains.
            better = (fit > best_fit) & (low <= 0) & (step > 0)
            best_step, best_low = torch.where(better, step, best_step), torch.where(better, low, best_low)
            best_fit = torch.where(better, fit, best_fit)
    return best_step, best_low


def _quantised(blocks: torch.Tensor, importance: torch.Tensor, bits: int) -> _Quantised:
    top, parts = 2**bits - 1, 2 ** (8 - bits)
    least, most = blocks.amin(-1, keepdim=True).clamp(max=0), blocks.amax(-1, keepdim=True).clamp(min=0)
    units = (most / top - least / top).amax(1, keepdim=True) / 255
    divisor = torch.where(units > 0, units, 1)
    if bits <= _MOST_SEARCHED_BITS:
        step, low = _searched(blocks / divisor, importance, top)
        scales = step.round().clamp_(1, 255)
        low += (step - scales) * top / 2  # The rounded grid keeps its middle.
    else:
        scales, low = ((most / top - least / top) / divisor).ceil().clamp_(1, 255), least / divisor
    zeros = (-low / scales * parts).round().clamp_(0, 255)
    levels = _levels(blocks / divisor, scales, -zeros * scales / parts, top)
    return _Quantised(units=units, scales=scales.byte(), zeros=zeros.byte(), levels=levels.byte())


def _joined(halves: torch.Tensor) -> torch.Tensor:
    """[..., 2] numbers of 16 bits as words, the first in the low half."""
    return halves.to(torch.int16).contiguous().view(torch.int32).squeeze(-1)


class Blocks(Format):
    """A panel is a line of its columns' units. Then each pair of blocks has a line of scales and zeros, and `bits`
    lines for either block. The low halves of a column's words there hold the block's first sixteen levels, bit after
    bit, and the high halves hold the rest."""

    dtype = torch.int32

    def __init__(self, bits: int) -> None:
        self.bits, self.top, self.zero_unit = bits, 2**bits - 1, 2.0 ** (bits - 8)
        self.name = "int8-blocks" if bits == 8 else f"int{bits}"
        self._done: WeakKeyDictionary[Weight, _Quantised] = WeakKeyDictionary()

    def suits(self, weight: Weight) -> bool:
        return can_be_quantised(weight) and weight.depth >= BLOCK

    def obstacle(self, weight: Weight) -> str | None:
        return not_finite(weight)

    def shape(self, weight: Weight) -> tuple[int, ...]:
        lines = 1 + blocks_in(weight.depth) // 2 * (1 + 2 * self.bits)
        return -(-weight.columns // _COLUMNS) * _COLUMNS // PANEL, lines, PANEL

    def _quantise(self, weight: Weight) -> _Quantised:
        if weight not in self._done:
            spare = blocks_in(weight.depth) * BLOCK - weight.depth
            importance = torch.ones(weight.depth) if weight.importance is None else weight.importance
            importance = pad(importance, (0, spare)).view(-1, BLOCK)
            # A few samples do not show all that a weight is for, so none of a block counts for nothing.
            importance = importance / importance.mean(-1, keepdim=True).clamp(min=1e-30) + 0.1
            parts = [
                _quantised(pad(rows.float(), (0, spare)).view(len(rows), -1, BLOCK), importance, self.bits)
                for rows in weight.tensor[0].split(max(1, _AT_ONCE // weight.depth))
            ]
            fields = {name: torch.cat([vars(part)[name] for part in parts]) for name in vars(parts[0])}
            self._done[weight] = _Quantised(**fields)
        return self._done[weight]

    def rounded(self, weight: Weight) -> torch.Tensor:
        done = self._quantise(weight)
        values = done.levels.float().sub_(done.zeros * self.zero_unit).mul_(done.scales).mul_(done.units)
        return values.flatten(1)[None, :, : weight.depth]

    def pack(self, weight: Weight) -> torch.Tensor:
        done = self._quantise(weight)
        levels = torch.unflatten(done.levels, -1, (2, BLOCK // 2))
        halves = torch.zeros(*levels.shape[:2], self.bits + 1, 2, dtype=torch.int32)
        for number in range(BLOCK // 2):
            line, shift = divmod(number * self.bits, 16)
            shifted = levels[..., number].int() << shift
            halves[:, :, line] |= shifted & 0xFFFF
            halves[:, :, line + 1] |= shifted >> 16
        pairs = _joined(halves[:, :, :-1]).view(weight.columns, -1, 2 * self.bits)
        ranges = _joined((done.scales.int() | done.zeros.int() << 8).view(weight.columns, -1, 2))
        lines = torch.cat([ranges.unsqueeze(-1), pairs], -1).flatten(1)
        return in_panels(torch.cat([done.units.flatten(1).view(torch.int32), lines], 1), _COLUMNS).unsqueeze(0)

    def element(self, stored: Buffer, column: Index, step: Index) -> Value:
        def half(line: Index, which: Index) -> Value:
            word = stored[0, column // PANEL, line, column % PANEL].to(torch.int64)
            return apply("shift_right", word, 16 * which) & 0xFFFF

        pair, second = 1 + step // (2 * BLOCK) * (1 + 2 * self.bits), step // BLOCK % 2
        first, bit, which = pair + 1 + second * self.bits, step % (BLOCK // 2) * self.bits, step // (BLOCK // 2) % 2
        stream = half(first + bit // 16, which) | half(first + minimum(bit // 16 + 1, self.bits - 1), which) * 0x10000
        level, ranges = apply("shift_right", stream, bit % 16) & self.top, half(pair, second)
        zero = apply("shift_right", ranges, 8).to(torch.float32) * self.zero_unit
        steps: Value = (level.to(torch.float32) - zero) * (ranges & 0xFF).to(torch.float32)
        return steps * apply("float_of", stored[0, column // PANEL, 0, column % PANEL])
