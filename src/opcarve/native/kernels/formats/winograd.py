"""3×3 filters, transformed for Winograd's convolution (winograd.h)."""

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
FEWEST_PATCHES = 12
"""With fewer, transforming the filters takes longer than it saves."""
FEWEST_TO_STORE = {2: FEWEST_PATCHES, 4: 32}
"""By a patch's side. Transformed filters are 1.8 or 4 times as large; for fewer patches, the driver transforms them."""
FEWEST_CHANNELS = 32
"""With fewer, in or out, transforming the image takes longer than it saves."""
MOST_MULTIPLICATIONS = 0.7
"""As a share of the direct convolution's. The rest pays for the transforms."""


def patches(step: Convolution, side: int) -> Index:
    return product((step.image.shape[0], *(ceil_divide(size, side) for size in step.area)))


def _is_plain_3x3(step: Convolution) -> bool:
    window = step.window
    shaped = list(window.size) == [3, 3] and step.groups == 1 and {*window.stride, *window.dilation} == {1}
    return shaped and fit_float32(step.image, step.filters)


def _best_side(steps: list[Convolution]) -> int | None:
    """The size of patch that pays for these convolutions together, if one does."""
    counts = {side: [example(patches(step, side)) for step in steps] for side in (4, 2)}
    multiplications = {
        side: sum(each) * (side + 2) ** 2 for side, each in counts.items() if max(each) >= FEWEST_PATCHES
    }
    best = min(multiplications, key=multiplications.__getitem__, default=None)
    direct = 9 * sum(example(step.pixels) for step in steps)
    return best if best and multiplications[best] < MOST_MULTIPLICATIONS * direct else None


def best_patch_side(weight: Weight) -> int | None:
    """The size of patch for all the convolutions by a weight, if Winograd's method pays for them."""
    steps = [step for step in weight.readers if isinstance(step, Convolution) and _is_plain_3x3(step)]
    channels = weight.tensor.shape[-1]
    if steps != weight.readers or channels % PANEL or min(channels, weight.columns) < FEWEST_CHANNELS:
        return None
    return _best_side(steps) if weight.allows_winograd and weight.is_finite else None


class Winograd(Format):
    """For patches of `side` by `side` outputs: one matrix of panels for each point of a patch."""

    dtype = torch.float32
    exact = True

    def __init__(self, side: int) -> None:
        self.name, self.side, self.points = f"winograd{side}", side, (side + 2) ** 2

    def suits(self, weight: Weight) -> bool:
        steps = (step for step in weight.readers if isinstance(step, Convolution))
        repaid = any(example(patches(step, self.side)) >= FEWEST_TO_STORE[self.side] for step in steps)
        return best_patch_side(weight) == self.side and repaid

    def shape(self, weight: Weight) -> tuple[int, ...]:
        return self.points, -(-weight.columns // PANEL), weight.tensor.shape[-1], PANEL

    def pack(self, weight: Weight) -> torch.Tensor:
        transform = torch.tensor(_FILTER_TRANSFORMS[self.side], dtype=torch.float64)
        by_tap = weight.tensor[0].double().permute(1, 2, 0, 3).reshape(9, -1)
        by_point = torch.kron(transform, transform) @ by_tap
        return in_panels(by_point.view(1, self.points, weight.columns, -1)).float()
