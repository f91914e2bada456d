"""The format of filters whose groups are much smaller than a panel (depthwise.h)."""

import math

import torch

from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.steps import Convolution
from opcarve.native.ir.weights import Format, Weight
from opcarve.native.kernels.driver import fit_float32
from opcarve.native.kernels.formats.panels import in_panels

_GROUP_SIZES = 2, 4, 8
"""The numbers of channels that a group may have, the same in and out."""


class NarrowGroups(Format):
    """NarrowGroups stores all groups side by side, as the columns of one float32 matrix.

    A panel for each group would be at least half zeros, so this is no larger than panels of 16-bit floats.
    """

    name = "float32"
    dtype = torch.float32
    exact = True

    def suits(self, weight: Weight) -> bool:
        groups, inputs = len(weight.tensor), weight.tensor.shape[-1]
        has_small_groups = groups > 1 and weight.columns in _GROUP_SIZES and inputs == weight.columns
        return has_small_groups and all(
            isinstance(step, Convolution) and len(step.area) <= 2 and fit_float32(step.image, step.filters)
            for step in weight.readers
        )

    def matrix_count(self, weight: Weight) -> int:
        return 1

    def shape(self, weight: Weight) -> tuple[int, ...]:
        return math.ceil(len(weight.tensor) * weight.columns / PANEL), weight.depth, PANEL

    def pack(self, weight: Weight) -> torch.Tensor:
        return in_panels(weight.tensor.reshape(1, -1, weight.depth)).float()
