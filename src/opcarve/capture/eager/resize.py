"""This module gives example inputs other sizes, keeping values that the model accepts."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opcarve.capture.eager.runs import Inputs
from opcarve.common.torch_private.graphs import pytree


def resized(example: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Return the example cropped or repeated to `shape`.

    Integers that are sorted along an axis, as offsets are, stay sorted: only the last of them is repeated.
    """
    if example.numel() == 0:
        return example.new_zeros(tuple(shape))
    for axis, new_length in enumerate(shape):
        old_length = example.shape[axis]
        if new_length != old_length:
            is_sorted = example.dtype in (torch.int32, torch.int64) and bool((example.diff(dim=axis) >= 0).all())
            positions = torch.arange(new_length)
            indices = positions.clamp(max=old_length - 1) if is_sorted else positions % old_length
            example = example.index_select(axis, indices)
    return example


def with_axes(inputs: Inputs, leaves: Mapping[str, Any], lengths: Mapping[tuple[str, int], int]) -> Inputs:
    """Return the named `leaves` in the structure of `inputs`, with the axes in `lengths` resized."""

    def resize(name: str, tensor: torch.Tensor) -> torch.Tensor:
        return resized(tensor, [lengths.get((name, axis), length) for axis, length in enumerate(tensor.shape)])

    new_leaves = [resize(name, leaf) if isinstance(leaf, torch.Tensor) else leaf for name, leaf in leaves.items()]
    new_inputs: Inputs = pytree.tree_unflatten(new_leaves, pytree.tree_structure(inputs))
    return new_inputs
