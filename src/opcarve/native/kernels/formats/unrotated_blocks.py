"""The format that keeps the codes of a weight that arrived quantised, so that it is not rounded a second time.

It is the layout of blocks.py in the model's own basis. The codes are found again from the weight's values, so they may
have come from any kind of checkpoint or from a factory. Only a scale that is no bfloat16 is rounded.
"""

import torch
from torch.nn.functional import pad

from opcarve.native.ir.weights import Weight
from opcarve.native.kernels.formats.blocks import Blocks, Quantised, quantise_blocks
from opcarve.native.kernels.formats.rotation import BLOCK, Rotation

_TOLERANCE = 1e-4
"""How far from a whole number of steps a value may be. float32 rounds the product of a code and its scale."""


def _blocks_of(rows: torch.Tensor) -> torch.Tensor:
    """Return some columns, one to a row, as [blocks, BLOCK]."""
    return pad(rows.float(), (0, -rows.shape[-1] % BLOCK)).reshape(-1, BLOCK)


def _common_steps(blocks: torch.Tensor, zero_point: int) -> torch.Tensor:
    """Return each block's step, if its values are from `-zero_point` to `zero_point - 1` times one, or else NaN."""
    least, most = blocks.amin(-1), blocks.amax(-1)
    extremes = torch.where(most > -least, most, least)
    steps = torch.where(extremes == 0, 0.0, torch.nan)
    for extreme_code in range(zero_point, 0, -1):
        open_blocks = steps.isnan().nonzero().flatten()
        trials = extremes[open_blocks] / -extreme_code
        codes = blocks[open_blocks] / trials.unsqueeze(-1)
        fits = ((codes - codes.round()).abs().amax(-1) <= _TOLERANCE) & (codes.amax(-1) < zero_point - 0.5)
        steps[open_blocks[fits]] = trials[fits]
    return steps


class UnrotatedBlocks(Blocks):
    """UnrotatedBlocks keeps each block whose values are whole multiples of one step, and rounds any other."""

    def __init__(self, bits: int) -> None:
        super().__init__(bits)
        self.name = f"int{bits}-unrotated"

    def keeps_codes_of(self, weight: Weight) -> bool:
        """Return whether every block of the weight is codes of this many bits times a scale."""
        parts = weight.tensor.detach()[:, :1], *weight.in_parts()  # One column rules most weights out.
        return not any(_common_steps(_blocks_of(part[0]), self.zero_point).isnan().any() for part in parts)

    def _nearest(self, rows: torch.Tensor, rotation: Rotation) -> Quantised:
        blocks = _blocks_of(rows)
        steps = _common_steps(blocks, self.zero_point).unsqueeze(-1)
        codes = (blocks / torch.where(steps == 0, 1, steps)).round_().nan_to_num_().add_(self.zero_point).byte()
        scales = steps.bfloat16()
        if (others := steps.isnan().flatten()).any():
            rounded = quantise_blocks(blocks[others], self.zero_point)
            scales[others], codes[others] = rounded.scales, rounded.codes
        return Quantised(scales=scales.view(len(rows), -1, 1), codes=codes.view(len(rows), -1, BLOCK))

    def _in_model_basis(self, rows: torch.Tensor, rotation: Rotation) -> torch.Tensor:
        return rows[:, : rotation.depth]

    def settle(self, weight: Weight) -> None:
        weight.allows_rotation, weight.equalisation = False, None
