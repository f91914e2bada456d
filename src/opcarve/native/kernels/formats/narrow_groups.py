"""Filters whose groups are narrower than a panel, side by side (depthwise.h)."""

import torch

from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.steps import Convolution
from opcarve.native.ir.weights import Format, Weight
from opcarve.native.kernels.driver import fit_float32
from opcarve.native.kernels.formats.panels import in_panels

MEMBERS = 2, 4, 8
"""The channels of a group, in and out."""


class NarrowGroups(Format):
    """All groups as the columns of one matrix. A panel for each would be at least half zeros, so this is no larger
    than panels of 16 bits."""

    name = "float32"
    dtype = torch.float32
    exact = True

    def suits(self, weight: Weight) -> bool:
        is_narrow = len(weight.tensor) > 1 and weight.columns in MEMBERS and weight.tensor.shape[-1] == weight.columns
        return is_narrow and all(
            isinstance(step, Convolution) and len(step.area) <= 2 and fit_float32(step.image, step.filters)
            for step in weight.readers
        )

    def matrices(self, weight: Weight) -> int:
        return 1

    def shape(self, weight: Weight) -> tuple[int, ...]:
        return -(-len(weight.tensor) * weight.columns // PANEL), weight.depth, PANEL

    def pack(self, weight: Weight) -> torch.Tensor:
        return in_panels(weight.tensor.reshape(1, -1, weight.depth)).float()
