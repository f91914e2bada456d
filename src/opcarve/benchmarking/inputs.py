"""This module holds the example inputs in a form that a process without torch can read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from opcarve.capture.model import Captured


@dataclass(frozen=True)
class Input:
    """An input is one leaf of the model's arguments."""

    name: str
    value: Any
    """This is a contiguous array for a tensor, and otherwise the value itself."""
    is_variable: bool
    """This is false for a constant, which export has fixed in the graph."""
    dtype: str | None = None
    """This is torch's name for the dtype of a tensor, and None for any other leaf."""
    strides: tuple[int, ...] = ()

    def for_torch(self) -> Any:
        """Return the leaf as the model was captured with it. Where it can, a tensor shares the array's memory."""
        import torch

        if self.dtype is None:
            return self.value
        tensor = torch.from_numpy(self.value).to(getattr(torch, self.dtype))
        if tensor.stride() == self.strides:
            return tensor
        strided = torch.empty_strided(tensor.shape, self.strides, dtype=tensor.dtype)
        # An expanded axis, whose stride is 0, stores only one element.
        stored = tuple(slice(None) if stride else slice(1) for stride in self.strides)
        strided[stored] = tensor[stored]
        return strided


def inputs_of(captured: Captured) -> list[Input]:
    """Return copies of the captured model's examples, in the order of its graph's inputs."""
    import torch

    from opcarve.capture.graph.signature import user_inputs
    from opcarve.common.compare import as_array, dtype_name

    inputs = []
    for (name, leaf), node in zip(captured.inputs.items(), user_inputs(captured.program), strict=True):
        if isinstance(leaf, torch.Tensor):
            array = np.array(as_array(leaf), order="C")
            inputs.append(Input(name, array, is_variable=True, dtype=dtype_name(leaf), strides=leaf.stride()))
        else:
            is_symbolic = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
            inputs.append(Input(name, leaf, is_variable=is_symbolic))
    return inputs


def named_values(inputs: Sequence[Input]) -> dict[str, Any]:
    """Return the inputs of a build by name. It takes no constants."""
    return {leaf.name: leaf.value for leaf in inputs if leaf.is_variable}


def graph_arrays(inputs: Sequence[Input]) -> list[Any]:
    """Return the inputs of an ONNX or OpenVINO graph, which takes no constants, and complex numbers as pairs."""
    arrays = [np.asarray(leaf.value) for leaf in inputs if leaf.is_variable]
    return [array[..., None].view(array.real.dtype) if np.iscomplexobj(array) else array for array in arrays]
