"""The layout that the float32 microkernels read. A panel is sixteen columns side by side, step by step in depth."""

import math
from dataclasses import dataclass

import torch

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import Index
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.program import JobField
from opcarve.native.ir.steps import Convolution, Embedding, MatMul, Recurrent, RoutedMatMul
from opcarve.native.ir.values import Value
from opcarve.native.ir.weights import ElementwiseFormat, Format, Weight
from opcarve.native.kernels.driver import fit_float32


def in_panels(matrices: torch.Tensor, multiple: int = PANEL) -> torch.Tensor:
    """Return [..., columns, depth] as [..., panels, depth, PANEL], padded with zeros to a `multiple` of columns."""
    padding = -matrices.shape[-2] % multiple
    padded = torch.nn.functional.pad(matrices, (0, 0, 0, padding)) if padding else matrices
    return torch.unflatten(padded, -2, (-1, PANEL)).mT


def is_multiplied(weight: Weight) -> bool:
    """Return whether a tuned driver multiplies by the weight. A matrix with one column is left to plain loops."""
    return any(
        fit_float32(*step.reads()[:2]) and (not isinstance(step, MatMul) or weight.columns > 1)
        for step in weight.readers
        if isinstance(step, MatMul | RoutedMatMul | Convolution | Recurrent)
    )


class Panels(ElementwiseFormat):
    """Panels is the base of the formats that are stored as [matrices, panels, depth, PANEL]."""

    header: str | None = None
    """The header that defines `oc_NAME_loader` (loader.h), which widens a panel. Float32 needs none."""

    def shape(self, weight: Weight) -> tuple[int, ...]:
        return math.ceil(weight.columns / PANEL), weight.depth, PANEL

    def pack(self, weight: Weight) -> torch.Tensor:
        return in_panels(weight.tensor.flatten(2)).to(self.dtype)

    def element(self, stored: Buffer, column: Index, step: Index) -> Value:
        return stored[0, column // PANEL, step, column % PANEL]

    def stored_without_simd(self, weight: Weight) -> Format | None:
        # Plain loops read a weight as the model has it, and padding to panels would only cost flash.
        is_read_by_loops = all(isinstance(step, MatMul | Convolution | Embedding) for step in weight.readers)
        return None if is_read_by_loops else self


class Float32(Panels):
    """Float32 stores a weight in panels, unrounded."""

    name = "float32"
    dtype = torch.float32
    exact = True

    def suits(self, weight: Weight) -> bool:
        return is_multiplied(weight)


@dataclass(frozen=True)
class Loader:
    """A Loader holds the header and the job's fields with which a driver widens a weight to float32."""

    header: str
    job: dict[str, JobField]


def loader_of(weight: Weight | None) -> Loader | None:
    """Return a weight's loader, or None unless it is stored in panels that need widening."""
    stored_as = weight.format if weight else None
    if weight is None or not isinstance(stored_as, Panels) or stored_as.header is None:
        return None
    panel_bytes = math.prod(stored_as.shape(weight)[1:]) * stored_as.dtype.itemsize
    return Loader(stored_as.header, {"loader": f"&oc_{stored_as.name}_loader", "panel_bytes": panel_bytes})
