"""What the drivers that multiply in bfloat16 share: their rounded operands, and the scratch of multiply_bfloat16.h."""

import torch

from opcarve.native import headers
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute
from opcarve.native.ir.index import Index
from opcarve.native.ir.lanes import PANEL

_WIDENED_ROWS = headers.constants("multiply_bfloat16.h")["OC_WIDENED_ROWS"]
_SIGNIFICANT_BITS = 8


def bfloat16_operand(x: Buffer) -> Buffer:
    """Return `x` rounded to bfloat16, in a row-major buffer of its own, which verification reads."""
    return compute(x.shape, lambda *index: x[index].to(torch.bfloat16), pinned=True)


def bfloat16_steps(x: torch.Tensor) -> torch.Tensor:
    """Return the distance between the two bfloat16 values around each element."""
    return torch.ldexp(torch.ones_like(x), torch.frexp(x).exponent - _SIGNIFICANT_BITS).masked_fill(x == 0, 0)


def elements_per_word(x: Buffer) -> int:
    """Return how many elements fill a word of four bytes, which is the unit that the multiply loops step by."""
    return 4 // x.dtype.itemsize


def widening_scratch(words: Index, weight_words: Index) -> Index:
    """Return the scratch that widens a product of `words` steps, whose panels have `weight_words` in all."""
    return 2 * (weight_words + words * _WIDENED_ROWS + PANEL)
