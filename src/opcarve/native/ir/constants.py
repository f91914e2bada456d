"""Known tensors as buffers, stored no larger than they have to be."""

import torch

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute
from opcarve.native.ir.dtypes import bits_of
from opcarve.native.ir.values import constant, count


def _repeats_along(tensor: torch.Tensor, axis: int) -> bool:
    if tensor.shape[axis] == 1 or tensor.stride(axis) == 0:
        return True
    bits = bits_of(tensor)
    first = bits.narrow(axis, 0, 1)
    # The first test settles it for a real weight.
    return torch.equal(first, bits.narrow(axis, 1, 1)) and torch.equal(first.expand_as(bits), bits)


def _progression(tensor: torch.Tensor) -> tuple[int, int] | None:
    """The start and step of an `arange`. As arithmetic it needs no storage, and indexing by it is a view."""
    if tensor.dtype != torch.int64 or tensor.numel() != max(tensor.shape):
        return None
    flat = tensor.flatten()
    start, step = int(flat[0]), int(flat[1]) - int(flat[0])
    small = max(abs(start), abs(step)) < 2**31
    return (start, step) if small and torch.equal(flat, start + step * torch.arange(len(flat))) else None


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """The smallest part that broadcasts to the whole."""
    for axis in range(tensor.dim() if tensor.numel() else 0):
        if _repeats_along(tensor, axis):
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def known(tensor: torch.Tensor) -> Buffer:
    tensor = tensor.detach()
    shape = tuple(tensor.shape)
    if tensor.numel() == 0:
        return Buffer(shape, tensor.dtype, known=tensor)
    core = without_repeats(tensor)
    if core.numel() == 1:
        return compute(shape, lambda *_: constant(core.item(), tensor.dtype), known=tensor)
    if progression := _progression(core):
        (start, step), axis = progression, core.shape.index(core.numel())
        return compute(shape, lambda *index: count(start + step * index[axis]), known=tensor)
    stored = Buffer(tuple(core.shape), tensor.dtype, "weight", data=lambda: core, known=core)
    return compute(
        shape,
        lambda *index: stored[[i if size > 1 else 0 for i, size in zip(index, core.shape, strict=True)]],
        known=tensor,
    )
