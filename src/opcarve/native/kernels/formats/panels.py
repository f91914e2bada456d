"""Formats that the float32 multiply loops read: sixteen columns side by side, one step of the depth after another."""

import math
from dataclasses import dataclass

import torch

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import Index
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.program import JobField
from opcarve.native.ir.steps import Convolution, MatMul, Recurrent, RoutedMatMul
from opcarve.native.ir.values import Value
from opcarve.native.ir.weights import ByElement, Weight
from opcarve.native.kernels.driver import fit_float32


def in_panels(matrices: torch.Tensor, multiple: int = PANEL) -> torch.Tensor:
    """[..., columns, depth] as [..., panels, depth, PANEL], with zeros up to a `multiple` of columns."""
    spare = -matrices.shape[-2] % multiple
    whole = torch.nn.functional.pad(matrices, (0, 0, 0, spare)) if spare else matrices
    return torch.unflatten(whole, -2, (-1, PANEL)).mT


def is_multiplied(weight: Weight) -> bool:
    """Whether a tuned driver multiplies by it."""
    return any(
        fit_float32(*step.reads()[:2]) and (not isinstance(step, MatMul) or weight.columns > 1)
        for step in weight.readers
        if isinstance(step, MatMul | RoutedMatMul | Convolution | Recurrent)
    )


class Panels(ByElement):
    """Stored as [matrices, panels, depth, PANEL], unless a subclass adds to a panel."""

    header: str | None = None
    """Defines `oc_NAME_loader` (loader.h), which widens a panel to float32. None for float32 itself."""

    def shape(self, weight: Weight) -> tuple[int, ...]:
        return -(-weight.columns // PANEL), weight.depth, PANEL

    def pack(self, weight: Weight) -> torch.Tensor:
        return in_panels(weight.tensor.flatten(2)).to(self.dtype)

    def element(self, stored: Buffer, column: Index, step: Index) -> Value:
        return stored[0, column // PANEL, step, column % PANEL]


class Float32(Panels):
    name = "float32"
    dtype = torch.float32
    exact = True

    def suits(self, weight: Weight) -> bool:
        return is_multiplied(weight)


@dataclass(frozen=True)
class Loader:
    """What a driver's call needs in order to widen a weight."""

    header: str
    job: dict[str, JobField]


def loader_of(weight: Weight | None) -> Loader | None:
    """None unless the weight is in panels that are narrower than float32's."""
    if weight is None or not isinstance(stored_as := weight.format, Panels) or stored_as.header is None:
        return None
    panel_bytes = math.prod(stored_as.shape(weight)[1:]) * stored_as.dtype.itemsize
    return Loader(stored_as.header, {"loader": f"&oc_{stored_as.name}_loader", "panel_bytes": panel_bytes})
