"""8-bit filters with one scale for each output, as the convolutions of levels read them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch.nn.functional import pad

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import Index
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.program import Computation
from opcarve.native.ir.steps import Convolution, MatMul
from opcarve.native.ir.values import Value, apply
from opcarve.native.ir.weights import Format, Weight
from opcarve.native.kernels.formats.panels import in_panels

Run = Literal["tap", "line", "column"]
"""Which weights lie together, padded to words of four: a tap's, a line of taps', or a depthwise filter's column."""

DEEPEST = 2**31 // (255 * 128)
"""A longer sum could overflow 32 bits."""
MOST_IN_A_PAIR = 128
"""Of two neighbouring weights together: times 255, it still fits in 16 bits."""
FEW_CHANNELS = 16
"""Fewer make a tap too short to be worth a turn of the loop over taps."""


def run_for(step: Computation) -> Run | None:
    """None if no driver takes the step."""
    if isinstance(step, MatMul):
        return "tap" if step.right.rank == 2 and step.left.dtype == torch.float32 else None
    if not isinstance(step, Convolution) or len(step.area) > 2 or step.image.dtype != torch.float32:
        return None
    if step.is_depthwise:
        return "column"
    channels = step.filters.shape[1]
    assert isinstance(channels, int)
    is_short = channels % 4 != 0 or channels < FEW_CHANNELS
    return "line" if is_short and step.groups == 1 and step.window.dilation[-1] == 1 else "tap"


def run_of(weight: Weight) -> Run | None:
    """The one that all its readers want."""
    wanted = {run_for(step) for step in weight.readers}
    return wanted.pop() if len(wanted) == 1 else None


def in_words(filters: torch.Tensor, run: Run) -> torch.Tensor:
    """[groups, columns, *taps, channels] as [groups, columns, words, 4]."""
    if run == "line":
        filters = filters.flatten(-2)
    elif run == "column" and filters.dim() == 5:
        filters = filters[..., 0].mT
    return pad(filters, (0, -filters.shape[-1] % 4)).reshape(*filters.shape[:2], -1, 4)


def can_hold(weight: Weight) -> bool:
    return weight.tensor.dtype == torch.float32 and weight.depth <= DEEPEST and run_of(weight) is not None


@dataclass(eq=False, kw_only=True)
class Int8Filters(Format):
    """One weight's levels, stored as [groups, panels, words, PANEL]. A driver folds the scales into its own."""

    run: Run
    codes: torch.Tensor
    """In the weight's shape."""
    scales: torch.Tensor
    """[groups, columns]"""
    factors: torch.Tensor | float = 1.0
    """What the weight was multiplied by, because the channels of its image are divided by it."""
    exact: bool = False
    """The levels and scales are the model's own."""

    name = "int8"
    dtype = torch.int32

    def suits(self, weight: Weight) -> bool:
        return weight.tensor.shape == self.codes.shape and run_of(weight) == self.run

    @property
    def merged_groups(self) -> int:
        """How many neighbouring groups are multiplied as one, so that their outputs fill a panel."""
        groups, columns = self.codes.shape[:2]
        counts = [count for count in range(1, groups + 1) if groups % count == 0 and (count - 1) * columns < PANEL]
        return counts[-1]

    @cached_property
    def words(self) -> torch.Tensor:
        """[matrices, columns, words, 4]. Merged groups lie along a matrix's diagonal, with zeros around them."""
        count = self.merged_groups
        groups = torch.unflatten(self.codes, 0, (-1, count))
        diagonal = torch.eye(count, dtype=torch.int8).view(count, *[1] * (groups.dim() - 3), count, 1)
        return in_words((groups.unsqueeze(-2) * diagonal).flatten(-2).flatten(1, 2), self.run)

    @property
    def byte_range(self) -> str:
        """The narrowest `oc_int8_range` (isa.h) that holds the levels."""
        words = self.words.short()
        if (words[..., ::2] + words[..., 1::2]).abs().max() <= MOST_IN_A_PAIR:
            return "OC_INT16_PAIRS"
        return "OC_SYMMETRIC_INT8" if words.min() > -128 else "OC_ANY_INT8"

    def rounded(self, weight: Weight) -> torch.Tensor:
        return self.codes * by_column(self.scales, self.codes) / self.factors

    def matrices(self, weight: Weight) -> int:
        return len(self.words)

    def shape(self, weight: Weight) -> tuple[int, ...]:
        return -(-self.words.shape[1] // PANEL), self.words.shape[2], PANEL

    def pack(self, weight: Weight) -> torch.Tensor:
        return in_panels(self.words.flatten().view(torch.int32).view(self.words.shape[:3]))

    def element(self, stored: Buffer, column: Index, step: Index) -> Value:
        """Only a product's matrix is read so."""
        scales = Buffer(tuple(self.scales.shape), torch.float32, "weight", data=lambda: self.scales)
        level = apply("shift_right", stored[0, column // PANEL, step // 4, column % PANEL], step % 4 * 8).to(torch.int8)
        return level.to(torch.float32) * scales[0, column]


def by_column(scales: torch.Tensor, filters: torch.Tensor) -> torch.Tensor:
    return scales.reshape(*scales.shape, *[1] * (filters.dim() - 2))


def own_format(weight: Weight, scales: torch.Tensor) -> Int8Filters | None:
    """For a weight that the model dequantised with `scales`, if int8 and one scale for each output hold it exactly."""
    shape, run = weight.tensor.shape[:2], run_of(weight)
    if run is None or not can_hold(weight) or scales.numel() not in (1, shape.numel()):
        return None
    scales = scales.float().flatten().expand(shape.numel()).reshape(shape)
    codes = (weight.tensor / by_column(scales, weight.tensor)).round().nan_to_num().clamp(-128, 127).to(torch.int8)
    own = Int8Filters(run=run, codes=codes, scales=scales, exact=True)
    return (
        own if torch.allclose(own.rounded(weight), weight.tensor, rtol=2**-22, atol=0) else None
    )  # Scales may be float64.
