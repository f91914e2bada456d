"""Giving a tensor the order in memory that it had when the model was traced."""

from typing import Any

import torch

from opcarve.common.torch_private.symbolic_sizes import example_size


def axis_order(traced: torch.Tensor) -> tuple[int, ...]:
    """From the slowest axis to the fastest. Axes of one element, and broadcast ones, stay where they are."""
    sizes, strides = ([example_size(each) for each in group] for group in (traced.shape, traced.stride()))
    telling = [axis for axis in range(traced.dim()) if sizes[axis] != 1 and strides[axis]]
    ranked = iter(sorted(telling, key=lambda axis: -strides[axis]))
    return tuple(next(ranked) if axis in telling else axis for axis in range(traced.dim()))


def inverse(order: tuple[int, ...]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def in_order(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    """The same values, dense in that order. It copies only if it must."""
    permuted = tensor.permute(order)
    return tensor if permuted.is_contiguous() else permuted.contiguous().permute(inverse(order))


def is_strided(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def as_traced(value: Any, traced: Any) -> Any:
    """For compiled code that has its inputs' strides built in."""
    if not is_strided(traced):
        return value
    strides = traced.stride()
    if not all(isinstance(each, int) for each in (*traced.shape, *strides)):
        return in_order(value, axis_order(traced))
    if value.stride() == strides:
        return value
    copy = value.new_empty_strided(value.shape, strides)
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    if 0 in strides and not torch.equal(value[distinct].expand_as(value), value):
        raise ValueError("its code was compiled for a broadcast input; compile it for a contiguous one")
    copy[distinct].copy_(value[distinct])
    return copy
