"""This module finds tensors that share memory. A program keeps them apart, so a write to one misses the other."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from opcarve.capture.eager.layouts import is_dense_tensor
from opcarve.capture.graph.signature import changed_placeholders, weights
from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.mapped import MappedTensor
from opcarve.common.torch_private.programs import storage_of


class _Addresses:
    """This presents a tensor's addresses as an array that NumPy can reason about, and never reads."""

    def __init__(self, tensor: torch.Tensor) -> None:
        size = tensor.element_size()
        self.__array_interface__ = {
            "data": (tensor.data_ptr(), True),
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * size for stride in tensor.stride()),
            "typestr": f"|V{size}",
            "version": 3,
        }


def first_overlap(values: Mapping[str, Any], written: Collection[str]) -> tuple[str, str] | None:
    """Return the name of a written tensor and that of another with which it has an element in common, or None."""
    if not written:
        return None
    spans = {
        name: np.asarray(_Addresses(value))
        for name, value in values.items()
        if is_dense_tensor(value) and value.numel() and not isinstance(value, MappedTensor)  # That has no address.
    }
    pairs = ((name, other) for name in written if name in spans for other in spans if other != name)
    return next(((name, other) for name, other in pairs if np.shares_memory(spans[name], spans[other])), None)


def without_aliasing(examples: Any, others: Iterable[torch.Tensor] = ()) -> Any:
    """Copy any example that shares storage with another or with `others`, as export would expect in every call."""
    seen = set(map(storage_of, others))

    def unshared(example: torch.Tensor) -> torch.Tensor:
        is_shared = storage_of(example) in seen
        seen.add(storage_of(example))
        return example.clone() if is_shared else example

    return pytree.tree_map_only(torch.Tensor, unshared, examples)


def overlapping_state_problem(program: ExportedProgram) -> str | None:
    """Return why a program cannot be compiled, if it writes to a weight that overlaps another."""
    changed = changed_placeholders(program)
    targets = {spec.arg.name: str(spec.target) for spec in program.graph_signature.input_specs}
    used = {node: value for node, value in weights(program).items() if node.users or node in changed}
    values = {targets[node.name]: value for node, value in used.items()}
    pair = first_overlap(values, [targets[node.name] for node in used if node in changed])
    if pair is None:
        return None
    written, other = pair
    return (
        f"the model writes to {written}, which shares memory with {other}, and a compiled model would keep them "
        "apart; keep one buffer, and take the other as a view of it inside forward"
    )
