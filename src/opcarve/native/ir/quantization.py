"""The typed steps on quantised tensors, whose elements are codes from 0 to 255 that stand for evenly spaced floats.

Calibration and models that arrive quantised both put a `Quantize` and a `Dequantize` where a tensor is quantised.
passes/int8_products.py then finds the products that can read and write the codes themselves.
"""

from dataclasses import dataclass, field

import torch

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.steps import Convolution, TypedStep

MAX_CODE = 255


@dataclass(frozen=True)
class QuantParams:
    """The quantisation parameters of a tensor: a code stands for `(code - zero_point) * scale`."""

    scale: float
    zero_point: int
    measurement: object = field(default=None, repr=False)
    """What calibration chose them from. Those of two tensors are not to pass for the same if they happen to agree."""


@dataclass(eq=False)
class Quantize(TypedStep):
    """Computes `round(x * inverse_scale) + zero_point`, with ties to even, clamped from `low` to `high`.

    A NaN gives `low`. A scale or a zero point that is a tensor broadcasts against `x`.
    """

    x: Buffer
    inverse_scale: Buffer | float
    zero_point: Buffer | int
    low: int = 0
    high: int = MAX_CODE
    stored_codes: Buffer | None = field(default=None, kw_only=True, repr=False)
    """The buffer in which verification finds the codes. The driver that writes them sets it."""
    codes_transposed: bool = field(default=False, kw_only=True)
    """Whether `stored_codes` is the result of a matrix product, laid out as [1, columns, rows]."""

    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.low >= 0 and self.high <= MAX_CODE else torch.int32

    def reads(self) -> list[Buffer]:
        return [operand for operand in (self.x, self.inverse_scale, self.zero_point) if isinstance(operand, Buffer)]


@dataclass(eq=False)
class Dequantize(TypedStep):
    """Turns codes into the floats that they stand for."""

    codes: Buffer
    qparams: QuantParams

    def dtype(self) -> torch.dtype:
        return torch.float32


@dataclass(frozen=True, kw_only=True)
class ChannelEpilogue:
    """The epilogue `clamp(sums * scale + shift + addend * addend_scale, low, high)`.

    Each field has a float64 for each channel.
    """

    scale: torch.Tensor = field(repr=False)
    shift: torch.Tensor = field(repr=False)
    addend_scale: torch.Tensor = field(repr=False)
    low: torch.Tensor = field(repr=False)
    high: torch.Tensor = field(repr=False)

    def limits(self, requantize: Quantize) -> list[torch.Tensor]:
        """Return the lowest and the highest code that this clamp and `requantize` leave, less the zero point."""
        assert isinstance(requantize.inverse_scale, float) and isinstance(requantize.zero_point, int)
        lowest = requantize.low - requantize.zero_point
        highest = requantize.high - requantize.zero_point
        return [(limit * requantize.inverse_scale).clamp(lowest, highest).round() for limit in (self.low, self.high)]


@dataclass(eq=False)
class QuantizedConvolution(Convolution):
    """Convolves an image of codes with an int8 weight.

    It gives floats, unless it has an `epilogue` and a `requantize`, which make its result codes again.
    """

    qparams: QuantParams = field(kw_only=True)
    """The image's quantisation parameters."""
    epilogue: ChannelEpilogue | None = field(default=None, kw_only=True)
    requantize: Quantize | None = field(default=None, kw_only=True, repr=False)
    addend: Buffer | None = field(default=None, kw_only=True)
    """A tensor that the epilogue adds, such as a residual connection."""
    addend_qparams: QuantParams | None = field(default=None, kw_only=True)
    """None if the addend holds floats."""

    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.requantize else torch.float32

    def reads(self) -> list[Buffer]:
        return [self.image, self.addend] if self.addend else [self.image]
