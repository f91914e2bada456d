"""Turn known tensors into buffers, stored no larger than they have to be."""

import torch

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute
from opcarve.native.ir.dtypes import bits_of
from opcarve.native.ir.values import constant, count
from opcarve.native.ir.views import broadcast

_MAX_PROGRESSION_TERM = 2**31
"""A larger start or step could make index arithmetic overflow."""


def _repeats_along(tensor: torch.Tensor, axis: int) -> bool:
    if tensor.shape[axis] == 1 or tensor.stride(axis) == 0:
        return True
    bits = bits_of(tensor)
    first, second = bits.narrow(axis, 0, 1), bits.narrow(axis, 1, 1)
    # Comparing two slices settles it for a real weight, without a pass over all of it.
    return torch.equal(first, second) and torch.equal(first.expand_as(bits), bits)


def _progression(tensor: torch.Tensor) -> tuple[int, int] | None:
    """Return the start and the step of an `arange`. As arithmetic it needs no storage, and indexing by it is a view."""
    if tensor.dtype != torch.int64 or tensor.numel() != max(tensor.shape):
        return None
    flat = tensor.flatten()
    start = int(flat[0])
    step = int(flat[1]) - start
    is_small = max(abs(start), abs(step)) < _MAX_PROGRESSION_TERM
    return (start, step) if is_small and torch.equal(flat, start + step * torch.arange(len(flat))) else None


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """Return the smallest part of a tensor that broadcasts to the whole."""
    if tensor.numel() == 0:
        return tensor
    for axis in range(tensor.dim()):
        if _repeats_along(tensor, axis):
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def known(tensor: torch.Tensor) -> Buffer:
    """Return a buffer with a tensor's values: from a constant or a formula if one gives them, or else from a weight."""
    tensor = tensor.detach()
    shape = tuple(tensor.shape)
    if tensor.numel() == 0:
        return Buffer(shape, tensor.dtype, known=tensor)
    core = without_repeats(tensor)
    if core.numel() == 1:
        return compute(shape, lambda *_: constant(core.item(), tensor.dtype), known=tensor)
    if progression := _progression(core):
        start, step = progression
        axis = core.shape.index(core.numel())
        return compute(shape, lambda *index: count(start + step * index[axis]), known=tensor)
    stored = Buffer(tuple(core.shape), tensor.dtype, "weight", data=lambda: core, known=core)
    return compute(shape, lambda *index: broadcast(stored, index), known=tensor)
