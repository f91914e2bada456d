"""This module tells how a tensor lies in memory, and gives it the order that it had when the model was traced."""

from typing import Any

import torch

from opcarve.common.torch_private.mapped import MappedTensor
from opcarve.common.torch_private.symbolic_sizes import example_size


def is_strided(value: Any) -> bool:
    """Return whether a value is a tensor with strides: neither sparse nor nested."""
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def is_dense_tensor(value: Any) -> bool:
    """Return whether a value is a strided tensor of torch's own class, whose elements can be saved and compared."""
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter, MappedTensor)
    return is_plain and is_strided(value) and not (value.is_meta or value.is_quantized)


def axis_order(traced: torch.Tensor) -> tuple[int, ...]:
    """Return the axes from the largest stride to the smallest. Broadcast axes, and those of length 1, stay put."""
    lengths = [example_size(length) for length in traced.shape]
    strides = [example_size(stride) for stride in traced.stride()]
    movable = [axis for axis in range(traced.dim()) if lengths[axis] != 1 and strides[axis]]
    by_stride = iter(sorted(movable, key=lambda axis: -strides[axis]))
    return tuple(next(by_stride) if axis in movable else axis for axis in range(traced.dim()))


def inverse_permutation(order: tuple[int, ...]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def in_order(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    """Return the same values, dense in that order of axes. The tensor is copied only if it must be."""
    permuted = tensor.permute(order)
    return tensor if permuted.is_contiguous() else permuted.contiguous().permute(inverse_permutation(order))


def distinct_elements(strides: tuple[int, ...]) -> tuple[slice, ...]:
    """Return the index that takes one element of every broadcast axis, since torch refuses to write to more."""
    return tuple(slice(None) if stride else slice(1) for stride in strides)


def as_traced(value: Any, traced: Any) -> Any:
    """Return a value with the strides of its traced counterpart, for compiled code that has those built in."""
    if not is_strided(traced):
        return value
    strides = traced.stride()
    if not all(isinstance(size, int) for size in (*traced.shape, *strides)):
        return in_order(value, axis_order(traced))
    if value.stride() == strides:
        return value
    copy = value.new_empty_strided(value.shape, strides)
    distinct = distinct_elements(strides)
    if 0 in strides and not torch.equal(value[distinct].expand_as(value), value):
        raise ValueError("its code was compiled for a broadcast input; compile it for a contiguous one")
    copy[distinct].copy_(value[distinct])
    return copy
