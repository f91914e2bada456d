"""Weights that stay 16-bit floats on disk and in memory."""

import torch

from opcarve.native.ir import dtypes
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import Index
from opcarve.native.ir.steps import Embedding
from opcarve.native.ir.values import Value
from opcarve.native.ir.weights import ByElement, Weight
from opcarve.native.kernels.formats.panels import Panels, is_multiplied


def obstacle_to(dtype: torch.dtype, tensor: torch.Tensor) -> str | None:
    """Why a float32 tensor cannot be rounded to `dtype`, if it cannot."""
    least, most = tensor.aminmax()
    largest, limits = float(torch.maximum(-least, most).detach()), torch.finfo(dtype)
    if not largest <= limits.max:
        return f"it holds {largest:g}, which is not a finite {dtypes.name_of(dtype)}"
    # Its ordinary elements are smaller than its largest, and would be subnormal.
    if 0 < largest < 16 * limits.smallest_normal:
        return f"its largest element, {largest:g}, is too small for {dtypes.name_of(dtype)}"
    return None


class Halves(Panels):
    """Float32 weights, rounded."""

    header = "halves.h"

    def __init__(self, dtype: torch.dtype) -> None:
        self.name, self.dtype = dtypes.name_of(dtype), dtype

    def suits(self, weight: Weight) -> bool:
        return weight.tensor.dtype == torch.float32 and is_multiplied(weight)

    def obstacle(self, weight: Weight) -> str | None:
        return obstacle_to(self.dtype, weight.tensor)


class OwnHalves(Halves):
    """The weights of a model that is already 16-bit."""

    exact = True

    def suits(self, weight: Weight) -> bool:
        return weight.tensor.dtype == self.dtype and is_multiplied(weight)

    def obstacle(self, weight: Weight) -> str | None:
        return None


class HalfRows(ByElement):
    """A float32 table that is only gathered from, rounded and left in its rows."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.name, self.dtype = f"{dtypes.name_of(dtype)}-rows", dtype

    def suits(self, weight: Weight) -> bool:
        return weight.tensor.dtype == torch.float32 and all(isinstance(step, Embedding) for step in weight.readers)

    def obstacle(self, weight: Weight) -> str | None:
        return obstacle_to(self.dtype, weight.tensor)

    def shape(self, weight: Weight) -> tuple[int, ...]:
        return weight.columns, weight.depth

    def pack(self, weight: Weight) -> torch.Tensor:
        return self.round(weight.tensor)

    def element(self, stored: Buffer, column: Index, step: Index) -> Value:
        return stored[0, column, step]


def halves_of(dtype: torch.dtype) -> tuple[ByElement, ...]:
    return Halves(dtype), HalfRows(dtype)
