"""Formats for a core with little memory, where padding to panels would cost flash and buy nothing."""

import torch
from torch.nn.functional import pad

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import Index
from opcarve.native.ir.values import Value
from opcarve.native.ir.weights import Weight
from opcarve.native.kernels.formats.filters import Int8Filters
from opcarve.native.kernels.formats.int8 import Int8Rows, can_be_quantised


class Int8RowsForLoops(Int8Rows):
    """Plain loops multiply by it too, and the activations stay floats."""

    def suits(self, weight: Weight) -> bool:
        return can_be_quantised(weight)


class RowFilters(Int8Filters):
    """A line of bytes for each output, or if depthwise, for each tap. A line is padded to four, and outputs to two."""

    dtype = torch.int8
    merged_groups = 1

    def _lines(self) -> torch.Tensor:
        filters = self.codes.flatten(2)
        if self.run == "column":
            return pad(filters.mT, (0, -filters.shape[1] % 4))
        return pad(filters, (0, -filters.shape[2] % 4, 0, -filters.shape[1] % 2))

    def shape(self, weight: Weight) -> tuple[int, ...]:
        return tuple(self._lines().shape[1:])

    def pack(self, weight: Weight) -> torch.Tensor:
        return self._lines()

    def element(self, stored: Buffer, column: Index, step: Index) -> Value:
        scales = Buffer(tuple(self.scales.shape), torch.float32, "weight", data=lambda: self.scales)
        return stored[0, column, step].to(torch.float32) * scales[0, column]
