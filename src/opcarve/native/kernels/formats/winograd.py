"""The format of 3×3 filters that are already transformed for Winograd's convolution (winograd.h)."""

import math

import torch

from opcarve.native.ir.index import Index, ceil_divide, example, product
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.steps import Convolution
from opcarve.native.ir.weights import Format, Weight
from opcarve.native.kernels.driver import fit_float32
from opcarve.native.kernels.formats.panels import in_panels

_FILTER_TRANSFORMS = {
    2: [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
    4: [[1 / 4, 0, 0], [-1 / 6, -1 / 6, -1 / 6], [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6], [1 / 24, -1 / 12, 1 / 6], [0, 0, 1]],
}  # fmt: skip
_MIN_PATCHES = 12
"""With fewer patches, transforming the filters takes longer than it saves."""
_MIN_PATCHES_TO_STORE = {2: _MIN_PATCHES, 4: 32}
"""The patches, by their side, that repay filters 1.8 or 4 times as large. For fewer, the driver transforms them."""
_MIN_CHANNELS = 32
"""With fewer channels, in or out, transforming the image takes longer than it saves."""
_MAX_MULTIPLICATION_SHARE = 0.7
"""The most multiplications, as a share of the direct convolution's. The rest pays for the transforms."""


def patches(step: Convolution, side: int) -> Index:
    """Return how many patches of `side` by `side` outputs cover a convolution's result."""
    return product((step.image.shape[0], *(ceil_divide(size, side) for size in step.area)))


def _is_plain_3x3(step: Convolution) -> bool:
    window = step.window
    is_dense = step.groups == 1 and {*window.stride, *window.dilation} == {1}
    return list(window.size) == [3, 3] and is_dense and fit_float32(step.image, step.filters)


def _cheapest_side(steps: list[Convolution]) -> int | None:
    """Return the side of a patch with the fewest multiplications, if that beats the direct convolution by enough."""
    multiplications = {}
    for side in (4, 2):
        counts = [example(patches(step, side)) for step in steps]
        if max(counts) >= _MIN_PATCHES:
            multiplications[side] = sum(counts) * (side + 2) ** 2
    best = min(multiplications, key=multiplications.__getitem__, default=None)
    direct = 9 * sum(example(step.pixels) for step in steps)
    return best if best and multiplications[best] < _MAX_MULTIPLICATION_SHARE * direct else None


def best_patch_side(weight: Weight) -> int | None:
    """Return the side of a patch for all the convolutions by a weight, or None if Winograd's method does not pay."""
    steps = [step for step in weight.readers if isinstance(step, Convolution) and _is_plain_3x3(step)]
    channels = weight.tensor.shape[-1]
    if steps != weight.readers or channels % PANEL or min(channels, weight.columns) < _MIN_CHANNELS:
        return None
    return _cheapest_side(steps) if weight.allows_winograd and weight.is_finite else None


class Winograd(Format):
    """Winograd stores one matrix of panels for each point of a transformed patch of `side` by `side` outputs."""

    dtype = torch.float32
    exact = True

    def __init__(self, side: int) -> None:
        self.name = f"winograd{side}"
        self.side = side
        self.points = (side + 2) ** 2

    def suits(self, weight: Weight) -> bool:
        steps = (step for step in weight.readers if isinstance(step, Convolution))
        is_repaid = any(example(patches(step, self.side)) >= _MIN_PATCHES_TO_STORE[self.side] for step in steps)
        return best_patch_side(weight) == self.side and is_repaid

    def shape(self, weight: Weight) -> tuple[int, ...]:
        return self.points, math.ceil(weight.columns / PANEL), weight.tensor.shape[-1], PANEL

    def pack(self, weight: Weight) -> torch.Tensor:
        transform = torch.tensor(_FILTER_TRANSFORMS[self.side], dtype=torch.float64)
        by_tap = weight.tensor[0].double().permute(1, 2, 0, 3).reshape(9, -1)
        by_point = torch.kron(transform, transform) @ by_tap
        return in_panels(by_point.view(1, self.points, weight.columns, -1)).float()
