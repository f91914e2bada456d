"""Other values for one input, at any shape, that keep what its example shows.

A model often relies on more than a dtype and a shape, and eager does not always notice when it is let down: with
unsorted offsets `embedding_bag` reads stray memory. So a mask stays a mask, sorted values stay sorted, distinct ones
stay distinct, and indices stay in their range. Patterns are looked for along the last axis that is longer than 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from opcarve.capture.eager.resize import resized

_MASKED_SCORE = -1e4
"""An additive mask holds zero, and this or less."""
_WIDEST_RANGE = 2**31
"""Integers that lie further apart are hashes or codes rather than indices, and are only shuffled."""


def _order(rows: torch.Tensor) -> int:
    """1 if no row ever falls, -1 if none ever rises, and 0 otherwise."""
    earlier, later = rows[..., :-1], rows[..., 1:]
    if (earlier <= later).all():
        return 1
    return -1 if (earlier >= later).all() else 0


def _mask_values(rows: torch.Tensor, dtype: torch.dtype) -> tuple[float, float] | None:
    """The lower and the higher of a mask's two values, or None if these are not the rows of a mask."""
    low, high = rows.min().item(), rows.max().item()
    if dtype == torch.bool or (low == high == 1 and not dtype.is_floating_point):
        return 0, 1
    is_pair = (low, high) == (0, 1) or (low <= _MASKED_SCORE and high == 0)
    return (low, high) if is_pair and ((rows == low) | (rows == high)).all() else None


def _are_covariances(rows: torch.Tensor) -> bool:
    """Symmetric and positive definite, as a Cholesky factorisation needs them."""
    if not rows.is_floating_point() or rows.dim() < 2 or rows.shape[-1] != rows.shape[-2] or rows.shape[-1] < 2:
        return False
    return (
        bool(rows.isfinite().all()) and torch.allclose(rows, rows.mT) and not torch.linalg.cholesky_ex(rows).info.any()
    )


def _are_numbered_boxes(rows: torch.Tensor) -> bool:
    """Rows of an image's number and four coordinates, as `roi_align` takes them."""
    return rows.shape[1:] == (5,) and bool(rows.any() and ((rows[:, 0] >= 0) & (rows[:, 0] % 1 == 0)).all())


@dataclass(frozen=True, kw_only=True)
class ValueGenerator:
    generator: torch.Generator
    lengths: Sequence[tuple[int, int]] = ()
    """Each dynamic axis's length in the examples and in the new sample, since integers may be indices along one."""
    varies: bool
    """False keeps as near to the example's own values as the new sizes allow."""

    def like(self, example: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        if example.numel() == 0 or 0 in shape:
            return resized(example, shape)
        if example.is_complex():
            return torch.complex(self.like(example.real, shape), self.like(example.imag, shape))
        rank = max((axis + 1 for axis, size in enumerate(example.shape) if size > 1 or shape[axis] > 1), default=0)
        wide = torch.float64 if example.is_floating_point() else torch.int64
        rows, wanted = example.detach().to(wide).reshape(example.shape[:rank] or (1,)), tuple(shape[:rank]) or (1,)
        if values := _mask_values(rows, example.dtype):
            made = torch.tensor(values, dtype=wide)[self._mask(rows == values[1], wanted).long()]
        elif _are_covariances(rows) and wanted[-1] == wanted[-2] and (self.varies or wanted != rows.shape):
            spread = torch.randn((*wanted[:-1], 2 * wanted[-1]), generator=self.generator).double()
            made = spread @ spread.mT * (rows.diagonal(0, -2, -1).mean() / spread.shape[-1])
        elif example.is_floating_point():
            made = self._floats(rows, wanted)
            if _are_numbered_boxes(rows):
                numbers = resized(rows[:, :1], (wanted[0], 1))
                top = replace(self, varies=False)._highest(0, int(numbers.max()), 1)
                made = torch.cat([numbers.clamp(max=top), made[:, 1:]], 1)
        else:
            made = self._integers(rows, wanted)
        return made.reshape(tuple(shape)).to(example.dtype)

    def _shuffled_in_rows(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.gather(-1, torch.rand(rows.shape, generator=self.generator).argsort(-1))

    def _mask(self, mask: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        is_uniform = bool(mask.all() or not mask.any())
        if not self.varies and (is_uniform or shape == mask.shape):
            return resized(mask, shape)
        is_matrix = mask.dim() > 1 and mask.shape[-2] > 1
        if is_matrix and not is_uniform and torch.equal(mask[..., 1:, 1:], mask[..., :-1, :-1]):
            # A causal or banded mask has one value along each diagonal, and its outermost diagonals continue.
            diagonal = torch.arange(shape[-1]) - torch.arange(shape[-2])[:, None]
            row, column = (-diagonal).clamp(0, mask.shape[-2] - 1), diagonal.clamp(0, mask.shape[-1] - 1)
            return resized(mask[..., row, column], shape)
        if order := _order(mask):
            # Padding. Each row keeps both values, so that none is masked whole; a lone element takes the commoner.
            first = bool(mask.any()) if is_uniform else order < 0
            if shape[-1] == 1:
                return torch.full(shape, first if 2 * (mask == first).sum() >= mask.numel() else not first)
            run = torch.randint(1, shape[-1], (*shape[:-1], 1), generator=self.generator)
            return (torch.arange(shape[-1]) < run) == first
        return self._shuffled_in_rows(resized(mask, shape))

    def _floats(self, rows: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        made = resized(rows, shape)
        if not self.varies and shape == rows.shape:
            return made
        finite = rows.nan_to_num(0, 0, 0)
        low, high = finite.min(), finite.max()
        if self.varies:
            noise = torch.rand(shape, generator=self.generator)
            if not rows.any():  # Zeros would hide every weight.
                return 2 * noise - 1
            shuffled = made.flatten()[torch.randperm(made.numel(), generator=self.generator)].reshape(shape)
            # Each value moves up to half of the way to the point of the example's range that is nearest to zero.
            anchor = torch.zeros_like(low).clamp(low, high) if low < high else 0
            made = anchor + (shuffled - anchor) * (0.5 + noise / 2)
        if low < high and rows.shape[-1] > 2 and (order := _order(rows)):
            made = made.sort(descending=order < 0).values
        are_probabilities = low >= 0 and rows.shape[-1] > 1 and ((rows.sum(-1) - 1).abs() < 1e-3).all()
        return made / made.sum(-1, keepdim=True).clamp(min=1e-30) if are_probabilities else made

    def _highest(self, low: int, high: int, needed: int) -> int:
        """The top of the new range, given that `needed` distinct values should fit into it.

        Integers that all lie within an axis's length may be indices along it, so they shrink with it. If the highest
        is that very length, as a last offset or a sequence's length is, it grows with it too.
        """
        ends = [new if high == old else new - 1 for old, new in self.lengths if low >= 0 and high <= old]
        if not self.varies:
            return min([high, *ends])
        followed = [new for old, new in self.lengths if high == old]
        return min([max([high, low + needed - 1, *followed]), *ends])

    def _integers(self, rows: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        low, high, length = int(rows.min()), int(rows.max()), shape[-1]
        order = _order(rows) if rows.shape[-1] > 1 else 0
        if high - low >= _WIDEST_RANGE:
            made = resized(rows, shape)
            return made.sort(descending=order < 0).values if order else self._shuffled_in_rows(made)
        are_distinct = rows.shape[-1] > 1 and bool(rows.sort().values.diff().all())
        top = self._highest(low, high, length if are_distinct else 1)
        if not self.varies and (not order or (shape == rows.shape and top == high)):
            return resized(rows, shape).clamp(max=top)
        low = min(low, top)
        # Sorted draws become distinct when 0, 1, 2, ... is added to them.
        spread = torch.arange(length) if are_distinct and top - low >= length - 1 else torch.zeros(1, dtype=torch.int64)
        draws = torch.randint(top - low + 1 - int(spread[-1]), shape, generator=self.generator)
        made = low + draws.sort().values + spread
        if not order:
            return self._shuffled_in_rows(made)
        made[..., -1], made[..., 0] = top, low
        return made if order > 0 else made.flip(-1)
