"""Turn known tensors into buffers, stored no larger than they have to be."""

from collections.abc import Sequence

import torch

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, current_program
from opcarve.native.ir.dtypes import bits_of
from opcarve.native.ir.lineage import Lineage
from opcarve.native.ir.values import Value, constant, count
from opcarve.native.ir.views import broadcast

_MAX_PROGRESSION_TERM = 2**31
"""A larger start or step could make index arithmetic overflow."""


def _repeats_along(tensor: torch.Tensor, axis: int) -> bool:
    first, second = (bits_of(tensor.narrow(axis, position, 1)) for position in (0, 1))
    # Comparing two slices settles it for a real weight, without a pass over all of it.
    return torch.equal(first, second) and torch.equal(first.expand_as(tensor), bits_of(tensor))


def _progression(tensor: torch.Tensor) -> tuple[int, int] | None:
    """Return the start and the step of an `arange`. As arithmetic it needs no storage, and indexing by it is a view."""
    if tensor.dtype != torch.int64 or tensor.numel() != max(tensor.shape):
        return None
    flat = tensor.flatten()
    start = int(flat[0])
    step = int(flat[1]) - start
    is_small = max(abs(start), abs(step)) < _MAX_PROGRESSION_TERM
    return (start, step) if is_small and torch.equal(flat, start + step * torch.arange(len(flat))) else None


def _always_repeats_along(lineage: Lineage, axis: int) -> bool:
    """Return whether a learned tensor repeats whatever the parameters are, as the result of `repeat` does."""
    if lineage.fold is None:
        return lineage.layout.strides[axis] == 0
    generator = torch.Generator().manual_seed(0)
    try:
        # Positive values suit a square root, and values of both signs a comparison with zero.
        return all(_repeats_along(lineage.recomputed(draw, generator, {}), axis) for draw in (torch.rand, torch.randn))
    except (RuntimeError, IndexError):  # An operator refuses random values.
        return False


def without_repeats(tensor: torch.Tensor, lineage: Lineage | None) -> torch.Tensor:
    """Return the smallest part of a tensor that broadcasts to the whole, and if it is learned, always will."""
    if tensor.numel() == 0:
        return tensor
    for axis in range(tensor.dim()):
        is_broadcast = tensor.shape[axis] == 1 or tensor.stride(axis) == 0
        if is_broadcast or (_repeats_along(tensor, axis) and (not lineage or _always_repeats_along(lineage, axis))):
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def known(tensor: torch.Tensor) -> Buffer:
    """Return a buffer with a tensor's values, from the weights file unless it is fixed and a formula gives them."""
    tensor = tensor.detach()
    shape = tuple(tensor.shape)
    if tensor.numel() == 0:
        return Buffer(shape, tensor.dtype, known=tensor)
    lineages = current_program().lineages
    core = without_repeats(tensor, lineages.of(tensor))
    lineage = lineages.of(core)
    if not lineage and core.numel() == 1:
        return compute(shape, lambda *_: constant(core.item(), tensor.dtype), known=tensor)
    if not lineage and (progression := _progression(core)):
        start, step = progression
        axis = core.shape.index(core.numel())
        return compute(shape, lambda *index: count(start + step * index[axis]), known=tensor)
    stored = Buffer(tuple(core.shape), tensor.dtype, "weight", data=lambda: core, known=core, lineage=lineage)
    return compute(shape, lambda *index: broadcast(stored, index), known=tensor)


def calibrated(tensor: torch.Tensor) -> Buffer:
    """Return a buffer of the weights file for values that calibration chose, which another build chooses anew."""
    return Buffer(tuple(tensor.shape), tensor.dtype, "weight", data=lambda: tensor, known=tensor, lineage=object())


def calibrated_numbers(numbers: Sequence[float], dtype: torch.dtype = torch.float32) -> list[Value]:
    """Return loads of a few such values, such as a scale and a zero point."""
    stored = calibrated(torch.tensor(numbers, dtype=dtype))
    return [stored[position] for position in range(len(numbers))]
