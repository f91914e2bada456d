"""This module makes other values for one input, at any shape, that keep the pattern which its example shows.

A model often relies on more than a dtype and a shape, and eager does not always notice when it is let down: with
unsorted offsets `embedding_bag` reads stray memory. So a mask stays a mask, sorted values stay sorted, distinct ones
stay distinct, and indices stay in their range. Patterns are looked for along the last axis that is longer than 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from opcarve.capture.eager.resize import resized

Shape = tuple[int, ...]

_MASKED_SCORE = -1e4
"""An additive mask holds zero, and this or less."""
_WIDEST_RANGE = 2**31
"""Integers that lie further apart are hashes or codes rather than indices, and are only shuffled."""
_PROBABILITY_TOLERANCE = 1e-3
"""Rows whose sums are this near to 1 are taken for probabilities."""
_ROI_COLUMNS = 5


def _sort_direction(rows: torch.Tensor) -> int:
    """Return 1 if no row ever falls, -1 if none ever rises, and 0 otherwise."""
    earlier, later = rows[..., :-1], rows[..., 1:]
    if (earlier <= later).all():
        return 1
    return -1 if (earlier >= later).all() else 0


def _mask_values(rows: torch.Tensor, dtype: torch.dtype) -> tuple[float, float] | None:
    """Return the lower and the higher of a mask's two values, or None if these are not the rows of a mask."""
    low, high = rows.min().item(), rows.max().item()
    if dtype == torch.bool or (low == high == 1 and not dtype.is_floating_point):
        return 0, 1
    is_pair = (low, high) == (0, 1) or (low <= _MASKED_SCORE and high == 0)
    return (low, high) if is_pair and ((rows == low) | (rows == high)).all() else None


def _are_covariances(rows: torch.Tensor) -> bool:
    """Return whether these are symmetric positive definite matrices, as a Cholesky factorisation needs."""
    if not rows.is_floating_point() or rows.dim() < 2 or rows.shape[-1] != rows.shape[-2] or rows.shape[-1] < 2:
        return False
    is_symmetric = bool(rows.isfinite().all()) and torch.allclose(rows, rows.mT)
    return is_symmetric and not torch.linalg.cholesky_ex(rows).info.any()


def _are_rois(rows: torch.Tensor) -> bool:
    """Return whether every row is an image's index and four coordinates, as `roi_align` takes them."""
    if rows.shape[1:] != (_ROI_COLUMNS,) or not rows.any():
        return False
    image_indices = rows[:, 0]
    return bool(((image_indices >= 0) & (image_indices % 1 == 0)).all())


def _are_probabilities(rows: torch.Tensor) -> bool:
    sum_to_one = ((rows.sum(-1) - 1).abs() < _PROBABILITY_TOLERANCE).all()
    return bool(rows.shape[-1] > 1 and rows.min() >= 0 and sum_to_one)


def _is_banded(mask: torch.Tensor) -> bool:
    """Return whether a mask has one value along every diagonal, as a causal or sliding-window one does."""
    return mask.dim() > 1 and mask.shape[-2] > 1 and torch.equal(mask[..., 1:, 1:], mask[..., :-1, :-1])


def _banded_mask(mask: torch.Tensor, shape: Shape) -> torch.Tensor:
    """Return a banded mask at another shape. Its outermost diagonals continue."""
    diagonal = torch.arange(shape[-1]) - torch.arange(shape[-2])[:, None]
    row = (-diagonal).clamp(0, mask.shape[-2] - 1)
    column = diagonal.clamp(0, mask.shape[-1] - 1)
    return resized(mask[..., row, column], shape)


@dataclass(frozen=True, kw_only=True)
class ValueGenerator:
    """A generator makes the tensors of one synthetic sample."""

    generator: torch.Generator
    resizings: Sequence[tuple[int, int]] = ()
    """The length of every dynamic axis in the examples and in the new sample. Integers may be indices along one."""
    varies: bool
    """Whether to draw other values. If not, they stay as near to the example's as the new sizes allow."""

    def like(self, example: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        """Return a tensor of this shape with the example's dtype and pattern."""
        if example.numel() == 0 or 0 in shape:
            return resized(example, shape)
        if example.is_complex():
            return torch.complex(self.like(example.real, shape), self.like(example.imag, shape))
        # Trailing axes of length 1 are dropped, so that a pattern is along the last axis.
        rank = max((axis + 1 for axis, size in enumerate(example.shape) if size > 1 or shape[axis] > 1), default=0)
        wide_dtype = torch.float64 if example.is_floating_point() else torch.int64
        rows = example.detach().to(wide_dtype).reshape(example.shape[:rank] or (1,))
        values = self._like_rows(rows, tuple(shape[:rank]) or (1,), example.dtype)
        return values.reshape(tuple(shape)).to(example.dtype)

    def _like_rows(self, rows: torch.Tensor, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        if mask_values := _mask_values(rows, dtype):
            _, high = mask_values
            return torch.tensor(mask_values, dtype=rows.dtype)[self._mask(rows == high, shape).long()]
        if not rows.is_floating_point():
            return self._integers(rows, shape)
        if _are_covariances(rows) and shape[-1] == shape[-2] and (self.varies or shape != rows.shape):
            return self._covariances(rows, shape)
        return self._rois(rows, shape) if _are_rois(rows) else self._floats(rows, shape)

    def _shuffled_in_rows(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.gather(-1, torch.rand(rows.shape, generator=self.generator).argsort(-1))

    def _mask(self, mask: torch.Tensor, shape: Shape) -> torch.Tensor:
        is_uniform = bool(mask.all() or not mask.any())
        if not self.varies and (is_uniform or shape == mask.shape):
            return resized(mask, shape)
        if not is_uniform and _is_banded(mask):
            return _banded_mask(mask, shape)
        if direction := _sort_direction(mask):
            leading_value = bool(mask.any()) if is_uniform else direction < 0
            return self._padding_mask(mask, shape, leading_value)
        return self._shuffled_in_rows(resized(mask, shape))

    def _padding_mask(self, mask: torch.Tensor, shape: Shape, leading_value: bool) -> torch.Tensor:
        """Return rows that switch value once, so that none is masked whole. A lone element takes the commoner value."""
        if shape[-1] == 1:
            is_commoner = 2 * (mask == leading_value).sum() >= mask.numel()
            return torch.full(shape, leading_value if is_commoner else not leading_value)
        run_lengths = torch.randint(1, shape[-1], (*shape[:-1], 1), generator=self.generator)
        return (torch.arange(shape[-1]) < run_lengths) == leading_value

    def _covariances(self, rows: torch.Tensor, shape: Shape) -> torch.Tensor:
        """Return the covariance matrices of random observations, with the example's mean variance."""
        observations = torch.randn((*shape[:-1], 2 * shape[-1]), generator=self.generator).double()
        return observations @ observations.mT * (rows.diagonal(0, -2, -1).mean() / observations.shape[-1])

    def _rois(self, rows: torch.Tensor, shape: Shape) -> torch.Tensor:
        coordinates = self._floats(rows, shape)[:, 1:]
        image_indices = resized(rows[:, :1], (shape[0], 1))
        highest = replace(self, varies=False)._highest(0, int(image_indices.max()), 1)
        return torch.cat([image_indices.clamp(max=highest), coordinates], 1)

    def _floats(self, rows: torch.Tensor, shape: Shape) -> torch.Tensor:
        values = resized(rows, shape)
        if not self.varies and shape == rows.shape:
            return values
        finite = rows.nan_to_num(0, 0, 0)
        low, high = finite.min(), finite.max()
        if self.varies:
            noise = torch.rand(shape, generator=self.generator)
            if not rows.any():  # Zeros would hide every weight.
                return 2 * noise - 1
            shuffled = values.flatten()[torch.randperm(values.numel(), generator=self.generator)].reshape(shape)
            # A value moves up to half of the way to the point of the example's range that is nearest to zero.
            anchor = torch.zeros_like(low).clamp(low, high) if low < high else 0
            values = anchor + (shuffled - anchor) * (0.5 + noise / 2)
        if low < high and rows.shape[-1] > 2 and (direction := _sort_direction(rows)):
            values = values.sort(descending=direction < 0).values
        return values / values.sum(-1, keepdim=True).clamp(min=1e-30) if _are_probabilities(rows) else values

    def _highest(self, low: int, high: int, distinct_count: int) -> int:
        """Return the top of the new range of integers, into which `distinct_count` different values should fit.

        Integers that all lie within an axis's length may be indices along it, so they shrink with it. If the highest
        is that very length, as a last offset or a sequence's length is, it grows with it too.
        """
        limits = [new if high == old else new - 1 for old, new in self.resizings if low >= 0 and high <= old]
        if self.varies:
            followed_lengths = [new for old, new in self.resizings if high == old]
            high = max([high, low + distinct_count - 1, *followed_lengths])
        return min([high, *limits])

    def _integers(self, rows: torch.Tensor, shape: Shape) -> torch.Tensor:
        low, high = int(rows.min()), int(rows.max())
        length = shape[-1]
        direction = _sort_direction(rows) if rows.shape[-1] > 1 else 0
        if high - low >= _WIDEST_RANGE:
            values = resized(rows, shape)
            return values.sort(descending=direction < 0).values if direction else self._shuffled_in_rows(values)
        are_distinct = rows.shape[-1] > 1 and bool(rows.sort().values.diff().all())
        new_high = self._highest(low, high, length if are_distinct else 1)
        if not self.varies and (not direction or (shape == rows.shape and new_high == high)):
            return resized(rows, shape).clamp(max=new_high)
        low = min(low, new_high)
        # Sorted draws become distinct when 0, 1, 2, ... is added to them.
        stay_distinct = are_distinct and new_high - low >= length - 1
        offsets = torch.arange(length) if stay_distinct else torch.zeros(1, dtype=torch.int64)
        draws = torch.randint(new_high - low + 1 - int(offsets[-1]), shape, generator=self.generator)
        values = low + draws.sort().values + offsets
        if not direction:
            return self._shuffled_in_rows(values)
        values[..., -1] = new_high
        values[..., 0] = low
        return values if direction > 0 else values.flip(-1)
