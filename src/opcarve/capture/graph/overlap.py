"""Tensors that share memory. A program takes each as a value of its own, so a write to one misses the other."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from opcarve.capture.eager.layouts import is_dense_tensor
from opcarve.capture.graph.signature import changed_placeholders, weights
from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.programs import storage_of


class _Addresses:
    """A tensor's addresses as an array that NumPy can reason about. It is never read."""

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
    """The name of a written tensor, and that of another that has an element in common with it."""
    if not written:
        return None
    spans = {
        name: np.asarray(_Addresses(each)) for name, each in values.items() if is_dense_tensor(each) and each.numel()
    }
    pairs = ((name, other) for name in written if name in spans for other in spans if other != name)
    return next((pair for pair in pairs if np.shares_memory(spans[pair[0]], spans[pair[1]])), None)


def without_aliasing(examples: Any, others: Iterable[torch.Tensor] = ()) -> Any:
    """With a copy of each example that shares its storage, since export would take that to hold in every call."""
    seen = set(map(storage_of, others))

    def alone(example: torch.Tensor) -> torch.Tensor:
        repeated = storage_of(example) in seen
        seen.add(storage_of(example))
        return example.clone() if repeated else example

    return pytree.tree_map_only(torch.Tensor, alone, examples)


def overlapping_state_problem(program: ExportedProgram) -> str | None:
    """Why the program cannot be compiled, if it writes to a weight that overlaps another."""
    changed = changed_placeholders(program)
    targets = {spec.arg.name: str(spec.target) for spec in program.graph_signature.input_specs}
    used = {node: value for node, value in weights(program).items() if node.users or node in changed}
    values = {targets[node.name]: value for node, value in used.items()}
    pair = first_overlap(values, [targets[node.name] for node in used if node in changed])
    return pair and (
        f"the model writes to {pair[0]}, which shares memory with {pair[1]}, and a compiled model would keep them "
        "apart; keep one buffer, and take the other as a view of it inside forward"
    )
