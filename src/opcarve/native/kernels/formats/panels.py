"""Formats that the float32 multiply loops read: sixteen columns side by side, one step of the depth after another."""

import torch

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import Index
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.steps import Convolution, MatMul
from opcarve.native.ir.values import Value
from opcarve.native.ir.weights import Format, Weight
from opcarve.native.kernels.driver import fit_float32


def in_panels(matrices: torch.Tensor, multiple: int = PANEL) -> torch.Tensor:
    """[..., columns, depth] as [..., panels, depth, PANEL], with zeros up to a `multiple` of columns."""
    spare = -matrices.shape[-2] % multiple
    whole = torch.nn.functional.pad(matrices, (0, 0, 0, spare)) if spare else matrices
    return torch.unflatten(whole, -2, (-1, PANEL)).mT


def is_multiplied(weight: Weight) -> bool:
    """Whether a tuned driver multiplies by it."""
    return any(
        fit_float32(*step.reads()) and (isinstance(step, Convolution) or weight.columns > 1)
        for step in weight.readers
        if isinstance(step, MatMul | Convolution)
    )


class Panels(Format):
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

    def suits(self, weight: Weight) -> bool:
        return is_multiplied(weight)
