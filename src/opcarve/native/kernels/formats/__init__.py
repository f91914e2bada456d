"""The formats that weights are stored in, and which of them each `--precision` offers."""

from dataclasses import dataclass

import torch

from opcarve.native.ir.weights import Format
from opcarve.native.kernels.formats.blocks import Blocks
from opcarve.native.kernels.formats.halves import OwnHalves, halves_of
from opcarve.native.kernels.formats.int8 import Int8Panels, Int8Rows
from opcarve.native.kernels.formats.panels import Float32
from opcarve.native.kernels.formats.winograd import Winograd

EXACT: tuple[Format, ...] = (OwnHalves(torch.float16), OwnHalves(torch.bfloat16), Winograd(4), Winograd(2), Float32())
BLOCKS = {bits: Blocks(bits) for bits in (4, 5, 6, 8)}


@dataclass(frozen=True, kw_only=True)
class Precision:
    formats: tuple[Format, ...]
    """Each weight takes the first of these that suits it, and otherwise the first of `EXACT`."""
    constants: torch.dtype | None = None
    """What large float32 tensors are rounded to where no format holds them, as a table of positions."""
    error_bound: float | None = 0.25
    """The default of `--error-bound`."""
    fallback_format: Format | None = None
    """What takes the place of `formats` if those are measured to cost the model too much."""
    bits: float | None = None
    """The mean bits of a weight in blocks, up to which the sensitive ones get more."""
    calibrates: bool = False
    """Whether samples let its convolutions run in int8."""


PRECISIONS = {
    "float32": Precision(formats=(), error_bound=None),
    "float16": Precision(formats=halves_of(torch.float16), constants=torch.float16),
    "bfloat16": Precision(formats=halves_of(torch.bfloat16), constants=torch.bfloat16),
    "int8": Precision(formats=(Int8Rows(), Int8Panels()), fallback_format=BLOCKS[8], calibrates=True),
    "int4": Precision(formats=(BLOCKS[4], *halves_of(torch.float16)), constants=torch.float16, error_bound=0.5, bits=5),
}
