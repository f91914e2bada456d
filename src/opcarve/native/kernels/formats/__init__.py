"""The formats that weights are stored in, and which of them each `--precision` offers.

`precision/formats.py` chooses among them, and `ir/weights.py` has the interface that they share.

| File                  | Holds                                                                      |
|-----------------------|----------------------------------------------------------------------------|
| `panels.py`           | float32 in panels, and the layout that other formats build on              |
| `halves.py`           | float16 and bfloat16, which are widened to float32 as they are loaded      |
| `bfloat16_pairs.py`   | bfloat16 for CPUs that multiply it                                         |
| `int8.py`             | int8 with one scale for each column, for matrix products and embeddings    |
| `blocks.py`           | 4 to 8 bits with one scale for each block, in the basis of `rotation.py`   |
| `unrotated_blocks.py` | the same layout, for a weight that arrived as codes and keeps them         |
| `filters.py`          | int8 filters, for convolutions on quantised tensors                        |
| `winograd.py`         | 3×3 filters, already transformed                                           |
| `narrow_groups.py`    | the float32 filters of convolutions with small groups                      |
"""

from dataclasses import dataclass

import torch

from opcarve.native.ir.weights import Format
from opcarve.native.kernels.formats.blocks import Blocks
from opcarve.native.kernels.formats.halves import ExactHalves, halves_of
from opcarve.native.kernels.formats.int8 import Int8Panels, Int8Rows
from opcarve.native.kernels.formats.panels import Float32
from opcarve.native.kernels.formats.unrotated_blocks import UnrotatedBlocks
from opcarve.native.kernels.formats.winograd import Winograd

EXACT: tuple[Format, ...] = (
    ExactHalves(torch.float16),
    ExactHalves(torch.bfloat16),
    Winograd(4),
    Winograd(2),
    Float32(),
)
"""The formats that do not quantise, in order of preference. Winograd's transform adds only float32 rounding."""
BLOCKS = {bits: Blocks(bits) for bits in (4, 5, 6, 8)}
UNROTATED_BLOCKS = (UnrotatedBlocks(4), UnrotatedBlocks(5))
"""Codes of 4 bits fit the first if they are symmetric, and the second if they have zero points."""


@dataclass(frozen=True, kw_only=True)
class Precision:
    """A Precision holds the formats and defaults of one value of `--precision`."""

    formats: tuple[Format, ...]
    """Each weight takes the first of these that suits it, and otherwise the first of `EXACT`."""
    constant_dtype: torch.dtype | None = None
    """The type that large float32 tensors with no format, such as a table of positions, are rounded to."""
    error_bound: float | None = 0.25
    """The default of `--error-bound`."""
    fallback_format: Format | None = None
    """The format that replaces `formats` if calibration finds that those cost the model too much."""
    mean_bits: float | None = None
    """The most that weights in blocks take, as mean bits per element. Sensitive weights get more than the others."""
    has_int8_convolutions: bool = False
    """Whether convolutions may run in int8, given real samples to calibrate on."""


PRECISIONS = {
    "float32": Precision(formats=(), error_bound=None),
    "float16": Precision(formats=halves_of(torch.float16), constant_dtype=torch.float16),
    "bfloat16": Precision(formats=halves_of(torch.bfloat16), constant_dtype=torch.bfloat16),
    "int8": Precision(formats=(Int8Rows(), Int8Panels()), fallback_format=BLOCKS[8], has_int8_convolutions=True),
    "int4": Precision(
        formats=(BLOCKS[4], *halves_of(torch.float16)), constant_dtype=torch.float16, error_bound=0.5, mean_bits=5
    ),
}
