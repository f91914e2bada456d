"""8-bit linear layers and embeddings (csrc/quantize.h, csrc/matmul_int8.h).

Weights have a scale for each output channel. Activations get theirs for each row at run time, so nothing is calibrated.
"""

import functools

import torch

from opcarve.native.ir.index import ceil_divide, example, product, unflatten
from opcarve.native.ir.program import Buffer, shared
from opcarve.native.kernels.tiles import PANEL, launch, operand, padded, pointer

BLOCK_COLUMNS = 64
SMALLEST = 4096
"""Weights with fewer elements than this stay float32: they cost little, and are often the sensitive ones."""
DEEPEST = 2**31 // (255 * 127)
"""A longer sum could overflow 32 bits."""


def suits(weight: Buffer, depth: int) -> bool:
    if weight.known is None or weight.rank != 2 or weight.dtype == torch.float64:
        return False
    return weight.known.numel() >= SMALLEST and 16 <= depth <= DEEPEST and bool(weight.known.isfinite().all())


def _by_rows(weight: torch.Tensor, reach: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """int8 rows, and the scale of each, at which its largest `reach` is 127."""
    scales = reach.amax(1) / 127
    levels = weight / torch.where(scales > 0, scales, 1)[:, None]
    return levels.round_().clamp_(-127, 127).to(torch.int8), scales


def table(weight: Buffer) -> tuple[Buffer, Buffer]:
    """An embedding's table in 8 bits, and the scale of each row."""
    known = weight.known
    assert known is not None
    parts = functools.cache(lambda: _by_rows(known, known.float().abs()))
    levels = Buffer(weight.shape, torch.int8, "weight", data=lambda: parts()[0])
    scales = Buffer(weight.shape[:1], torch.float32, "weight", data=lambda: parts()[1])
    return levels, scales


def _panels(weight: torch.Tensor) -> torch.Tensor:
    """x86 adds each two neighbouring products in 16 bits. Their weights, once rounded, sum to at most 128 in size, and
    128 × 255 fits."""
    depth, columns = weight.shape
    rows = torch.nn.functional.pad(weight.T.float(), (0, -depth % (4 * PANEL), 0, -columns % BLOCK_COLUMNS))
    rows = rows.unflatten(1, (-1, 4, PANEL)).transpose(2, 3).flatten(1)
    first, second = rows[:, ::2], rows[:, 1::2]
    levels, scales = _by_rows(rows, (first + second).abs().maximum(first.abs()).maximum(second.abs()))
    head = torch.stack([scales, levels.sum(1, dtype=torch.int32).float()], 1)
    words = torch.cat([head.view(torch.int32), levels.view(torch.int32)], 1)
    return words.view(-1, PANEL, words.shape[1]).transpose(1, 2).contiguous().view(torch.float32)


def _quantized(x: Buffer, words: int) -> Buffer:
    *outer, length = x.shape
    grid = 1, product(outer), PANEL + words
    row = pointer(grid[:2], operand(x), lambda _, row: (*unflatten(row, outer), 0))
    return launch("quantize", grid, grid[1:], lambda _, row, word: (row, word), grid[2], length=length, row=row)


def matmul(x: Buffer, weight: Buffer) -> Buffer:
    """[..., depth] by a known [depth, columns]."""
    *outer, depth = x.shape
    columns, words, known = weight.shape[1], example(padded(ceil_divide(depth, 4))), weight.known
    assert known is not None
    left = shared(("quantized", x), lambda: _quantized(x, words))
    panels = ceil_divide(columns, BLOCK_COLUMNS) * (BLOCK_COLUMNS // PANEL)
    right = Buffer((panels, words + 2, PANEL), torch.float32, "weight", data=lambda: _panels(known))
    grid = 1, product(outer), columns
    return launch(
        "matmul_int8",
        grid,
        (*outer, columns),
        lambda _, row, column: (*unflatten(row, outer), column),
        6 * BLOCK_COLUMNS,
        words=words,
        left=pointer(grid[:2], left, lambda _, row: (row, 0)),
        right=pointer(grid[:1], right, lambda _: (0, 0, 0)),
    )
