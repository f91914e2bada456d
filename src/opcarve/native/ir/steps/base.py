"""What all typed steps have in common."""

from dataclasses import dataclass
from functools import cached_property

import torch

from opcarve.native.ir import dtypes
from opcarve.native.ir.buffers import Buffer, Shape
from opcarve.native.ir.program import Computation


@dataclass(eq=False)
class TypedStep(Computation):
    """A step that names an operation and its operands. The `select` pass gives it to a driver."""

    def shape(self) -> Shape:
        """Return the result's shape. Most steps keep their first operand's."""
        return self.reads()[0].shape

    def dtype(self) -> torch.dtype:
        """Return the result's dtype."""
        return dtypes.computed_in(self.reads()[0].dtype)

    @cached_property
    def out(self) -> Buffer:
        return Buffer(self.shape(), self.dtype())

    def reads(self) -> list[Buffer]:
        return [value for name, value in vars(self).items() if isinstance(value, Buffer) and name != "out"]
