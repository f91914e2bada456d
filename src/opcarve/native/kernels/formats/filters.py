"""The formats of int8 filters with one scale for each output channel, for convolutions on quantised tensors."""

import math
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

_MAX_DEPTH = 2**31 // (255 * 128)
"""A longer sum could overflow 32 bits."""
MAX_PAIR_SUM = 128
"""The largest sum of two neighbouring weights that, times 255, still fits in 16 bits."""
BYTE_RANGES = "OC_INT16_PAIRS", "OC_SYMMETRIC_INT8", "OC_ANY_INT8"
"""The values of `oc_int8_range`, each of which includes those before it."""
_MIN_TAP_CHANNELS = 16
"""With fewer channels, a tap is too short to be worth an iteration of the loop over taps."""


def _run_for(step: Computation) -> Run | None:
    """Return the run that a step's driver reads, or None if no int8 driver takes the step."""
    if isinstance(step, MatMul):
        return "tap" if step.right.rank == 2 and step.left.dtype == torch.float32 else None
    if not isinstance(step, Convolution) or len(step.area) > 2 or step.image.dtype != torch.float32:
        return None
    if step.is_depthwise:
        return "column"
    channels = step.filters.shape[1]
    assert isinstance(channels, int)
    is_short = channels % 4 != 0 or channels < _MIN_TAP_CHANNELS
    return "line" if is_short and step.groups == 1 and step.window.dilation[-1] == 1 else "tap"


def run_of(weight: Weight) -> Run | None:
    """Return the run that all the weight's readers want, or None if they do not agree on one."""
    wanted = {_run_for(step) for step in weight.readers}
    return wanted.pop() if len(wanted) == 1 else None


def in_words(filters: torch.Tensor, run: Run) -> torch.Tensor:
    """Return [groups, columns, *taps, channels] as [groups, columns, words, 4], with each run padded to a word."""
    if run == "line":
        filters = filters.flatten(-2)
    elif run == "column" and filters.dim() == 5:
        filters = filters[..., 0].mT
    return pad(filters, (0, -filters.shape[-1] % 4)).reshape(*filters.shape[:2], -1, 4)


def fits_int8_filters(weight: Weight) -> bool:
    """Return whether the weight could be stored as `Int8Filters`."""
    return weight.tensor.dtype == torch.float32 and weight.depth <= _MAX_DEPTH and run_of(weight) is not None


@dataclass(eq=False, kw_only=True)
class Int8Filters(Format):
    """An Int8Filters holds one weight's codes and scales, and stores the codes as [groups, panels, words, PANEL].

    The scales are not stored with them, since a driver folds them into its own.
    """

    run: Run
    codes: torch.Tensor
    """The int8 values, in the weight's shape."""
    scales: torch.Tensor
    """The scales, as [groups, columns]."""
    factors: torch.Tensor | float = 1.0
    """The equalisation factors that the weight was multiplied by, because its input is divided by them."""
    exact: bool = False
    """Whether the codes and scales are the model's own."""

    name = "int8"
    dtype = torch.int32
    reads_codes = True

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
        """The codes as [matrices, columns, words, 4]. Merged groups lie along a matrix's diagonal, among zeros."""
        count = self.merged_groups
        groups = torch.unflatten(self.codes, 0, (-1, count))
        diagonal = torch.eye(count, dtype=torch.int8).view(count, *[1] * (groups.dim() - 3), count, 1)
        return in_words((groups.unsqueeze(-2) * diagonal).flatten(-2).flatten(1, 2), self.run)

    @cached_property
    def byte_range(self) -> str:
        """The narrowest `oc_int8_range` (isa.h) that holds the codes."""
        words = self.words.short()
        if (words[..., ::2] + words[..., 1::2]).abs().max() <= MAX_PAIR_SUM:
            return "OC_INT16_PAIRS"
        return "OC_SYMMETRIC_INT8" if words.min() > -128 else "OC_ANY_INT8"

    def rounded(self, weight: Weight) -> torch.Tensor:
        return self.codes * by_column(self.scales, self.codes) / self.factors

    def rounded_like(self, weight: Weight, constant: torch.Tensor, transposed: bool) -> torch.Tensor:
        return rounded_filters(weight)

    def matrix_count(self, weight: Weight) -> int:
        return len(self.words)

    def shape(self, weight: Weight) -> tuple[int, ...]:
        return math.ceil(self.words.shape[1] / PANEL), self.words.shape[2], PANEL

    def pack(self, weight: Weight) -> torch.Tensor:
        return in_panels(self.words.flatten().view(torch.int32).view(self.words.shape[:3]))

    def element(self, stored: Buffer, column: Index, step: Index) -> Value:
        word = stored[0, column // PANEL, step // 4, column % PANEL]
        return self._dequantised(apply("shift_right", word, step % 4 * 8).to(torch.int8), column)

    def _dequantised(self, code: Value, column: Index) -> Value:
        """Scale a code of the first group. Plain loops read only a matrix product's weight, which has no other."""
        scales = Buffer(tuple(self.scales.shape), torch.float32, "weight", data=lambda: self.scales, lineage=self)
        return code.to(torch.float32) * scales[0, column]

    def stored_without_simd(self, weight: Weight) -> Format | None:
        return RowFilters(run=self.run, codes=self.codes, scales=self.scales, factors=self.factors, exact=self.exact)


class RowFilters(Int8Filters):
    """RowFilters is a microcontroller's layout, with no panels: a line of bytes for each output channel.

    A depthwise filter has a line for each tap instead. A line is padded to four bytes, and the outputs to two.
    """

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
        return self._dequantised(stored[0, column, step], column)


def by_column(scales: torch.Tensor, filters: torch.Tensor) -> torch.Tensor:
    """Return [groups, columns] scales in a shape that broadcasts against the filters."""
    return scales.reshape(*scales.shape, *[1] * (filters.dim() - 2))


def rounded_filters(weight: Weight) -> torch.Tensor:
    """Return the values that the kernels see, as torch's convolution takes them: [outputs, inputs, *taps]."""
    assert weight.format
    return weight.format.rounded(weight).movedim(-1, 2).flatten(0, 1)


def exact_int8_filters(weight: Weight, scales: torch.Tensor) -> Int8Filters | None:
    """Recover the codes of a weight that the model dequantised with `scales`, if `Int8Filters` holds it exactly."""
    shape, run = weight.tensor.shape[:2], run_of(weight)
    if run is None or not fits_int8_filters(weight) or scales.numel() not in (1, shape.numel()):
        return None
    scales = scales.float().flatten().expand(shape.numel()).reshape(shape)
    codes = (weight.tensor / by_column(scales, weight.tensor)).round().nan_to_num().clamp(-128, 127).to(torch.int8)
    filters = Int8Filters(run=run, codes=codes, scales=scales, exact=True)
    # The model's scales may be float64, which leaves a difference in the last bits.
    return filters if torch.allclose(filters.rounded(weight), weight.tensor, rtol=2**-22, atol=0) else None
