"""The format of weights that are multiplied in bfloat16, by inputs rounded to it too (multiply_bfloat16.h)."""

import math

import torch
from torch.nn.functional import pad

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import Index
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.program import Computation
from opcarve.native.ir.steps import Convolution, Embedding, MatMul
from opcarve.native.ir.values import Value
from opcarve.native.ir.weights import ElementwiseFormat, Weight
from opcarve.native.kernels.driver import fit_float32
from opcarve.native.kernels.formats.halves import obstacle_to
from opcarve.native.kernels.formats.winograd import Winograd


def _multiplies_pairs(step: Computation) -> bool:
    """Return whether a step has a driver that multiplies pairs of bfloat16."""
    if isinstance(step, Convolution):
        # An odd number of channels is padded, and groups that lie side by side have no room for that.
        is_paired = step.groups == 1 or step.filters.shape[1] % 2 == 0
        return is_paired and fit_float32(step.image, step.filters)
    return isinstance(step, MatMul) and step.right.shape[-1] != 1 and fit_float32(step.left, step.right)


class Bfloat16Pairs(ElementwiseFormat):
    """Bfloat16Pairs stores [matrices, panels, words, PANEL, 2], with two neighbouring channels in each word."""

    name = "bfloat16"
    dtype = torch.bfloat16

    def suits(self, weight: Weight) -> bool:
        # Winograd's convolution in float32 needs a quarter of the products, where bfloat16 only halves their time.
        if Winograd(4).suits(weight):
            return False
        products = [step for step in weight.readers if not isinstance(step, Embedding)]
        return weight.tensor.dtype == torch.float32 and bool(products) and all(map(_multiplies_pairs, products))

    def obstacle(self, weight: Weight) -> str | None:
        return obstacle_to(self.dtype, weight.tensor)

    def shape(self, weight: Weight) -> tuple[int, ...]:
        channels = weight.tensor.shape[-1]
        taps = weight.depth // channels
        return math.ceil(weight.columns / PANEL), taps * math.ceil(channels / 2), PANEL, 2

    def pack(self, weight: Weight) -> torch.Tensor:
        columns = pad(self.round(weight.tensor), (0, weight.tensor.shape[-1] % 2)).flatten(2)
        panels = pad(columns, (0, 0, 0, -weight.columns % PANEL)).unflatten(1, (-1, PANEL))
        return torch.unflatten(panels, -1, (-1, 2)).transpose(2, 3)

    def element(self, stored: Buffer, column: Index, step: Index) -> Value:
        return stored[0, column // PANEL, step // 2, column % PANEL, step % 2]


BFLOAT16_PAIRS = Bfloat16Pairs()
