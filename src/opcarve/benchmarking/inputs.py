"""The example inputs, in a form that a process without torch can read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from opcarve.capture.model import Captured


@dataclass(frozen=True)
class Input:
    """One leaf of the model's arguments."""

    name: str
    value: Any
    """A contiguous array for a tensor, and otherwise the value itself."""
    variable: bool
    """False for a constant that export fixed."""
    dtype: str | None = None
    strides: tuple[int, ...] = ()

    def for_torch(self) -> Any:
        """The leaf as the model was captured with it. Where it can, a tensor shares the array's memory."""
        import torch

        if self.dtype is None:
            return self.value
        tensor = torch.from_numpy(self.value).to(getattr(torch, self.dtype))
        if tensor.stride() == self.strides:
            return tensor
        strided = torch.empty_strided(tensor.shape, self.strides, dtype=tensor.dtype)
        once = tuple(slice(None if stride else 1) for stride in self.strides)  # An expanded axis has one element.
        strided[once] = tensor[once]
        return strided


def inputs_of(captured: Captured) -> list[Input]:
    import torch

    from opcarve.capture.graph.signature import user_inputs
    from opcarve.common.compare import as_array, dtype_name

    return [
        Input(name, np.array(as_array(leaf), order="C"), True, dtype_name(leaf), leaf.stride())
        if isinstance(leaf, torch.Tensor)
        else Input(name, leaf, isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool))
        for (name, leaf), node in zip(captured.inputs.items(), user_inputs(captured.program), strict=True)
    ]


def graph_arrays(inputs: Sequence[Input]) -> list[Any]:
    """The inputs of an ONNX or OpenVINO graph, which holds no constants and has complex numbers as pairs."""
    arrays = [np.asarray(each.value) for each in inputs if each.variable]
    return [each[..., None].view(each.real.dtype) if each.dtype.kind == "c" else each for each in arrays]
