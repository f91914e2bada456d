"""The formats of weights that stay 16-bit floats on disk and in memory."""

import torch

from opcarve.native.ir import dtypes
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import Index
from opcarve.native.ir.steps import Embedding
from opcarve.native.ir.values import Value
from opcarve.native.ir.weights import ElementwiseFormat, Weight
from opcarve.native.kernels.formats.panels import Panels, is_multiplied

_SUBNORMAL_MARGIN = 16
"""A tensor's typical elements are smaller than its largest, and with less margin than this they would be subnormal."""


def obstacle_to(dtype: torch.dtype, tensor: torch.Tensor) -> str | None:
    """Return why a float32 tensor cannot be rounded to `dtype`, or None if it can."""
    least, most = tensor.aminmax()
    largest = float(torch.maximum(-least, most).detach())
    limits = torch.finfo(dtype)
    if not largest <= limits.max:
        return f"it holds {largest:g}, which is not a finite {dtypes.name_of(dtype)}"
    if 0 < largest < _SUBNORMAL_MARGIN * limits.smallest_normal:
        return f"its largest element, {largest:g}, is too small for {dtypes.name_of(dtype)}"
    return None


class Halves(Panels):
    """Halves stores a float32 weight in panels, rounded to float16 or bfloat16."""

    header = "halves.h"

    def __init__(self, dtype: torch.dtype) -> None:
        self.name, self.dtype = dtypes.name_of(dtype), dtype

    def suits(self, weight: Weight) -> bool:
        return weight.tensor.dtype == torch.float32 and is_multiplied(weight)

    def obstacle(self, weight: Weight) -> str | None:
        return obstacle_to(self.dtype, weight.tensor)


class ExactHalves(Halves):
    """ExactHalves stores the weight of a model that is already 16-bit."""

    exact = True

    def suits(self, weight: Weight) -> bool:
        return weight.tensor.dtype == self.dtype and is_multiplied(weight)

    def obstacle(self, weight: Weight) -> str | None:
        return None


class HalfRows(ElementwiseFormat):
    """HalfRows stores a float32 table that only embeddings read, rounded and left in its rows."""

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


def halves_of(dtype: torch.dtype) -> tuple[ElementwiseFormat, ...]:
    """Return the formats that round to a 16-bit type: one for products, and one for embeddings."""
    return Halves(dtype), HalfRows(dtype)
