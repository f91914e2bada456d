"""Steps on levels: the bytes from 0 to 255 that stand for evenly spaced floats.

Calibration and models that arrive quantised both put a `Quantize` and a `Dequantize` where a tensor is rounded.
`passes/levels.py` then finds the products that can read and write the levels themselves.
"""

from dataclasses import dataclass, field

import torch

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.steps import Convolution, TypedStep

MAX_CODE = 255


@dataclass(frozen=True)
class QuantParams:
    """A level stands for `(level - zero) * scale`."""

    scale: float
    zero_point: int


@dataclass(eq=False)
class Quantize(TypedStep):
    """`round(x * inverse) + zero`, ties to even, clamped. A NaN gives `low`. Tensors broadcast against `x`."""

    x: Buffer
    inverse_scale: Buffer | float
    zero_point: Buffer | int
    low: int = 0
    high: int = MAX_CODE
    stored_codes: Buffer | None = field(default=None, kw_only=True, repr=False)
    """Set by the driver that writes the levels: where verification finds them."""
    codes_transposed: bool = field(default=False, kw_only=True)
    """They are those of a matrix product, as [1, columns, rows]."""

    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.low >= 0 and self.high <= MAX_CODE else torch.int32

    def reads(self) -> list[Buffer]:
        return [each for each in (self.x, self.inverse_scale, self.zero_point) if isinstance(each, Buffer)]


@dataclass(eq=False)
class Dequantize(TypedStep):
    codes: Buffer
    qparams: QuantParams

    def dtype(self) -> torch.dtype:
        return torch.float32


@dataclass(frozen=True, kw_only=True)
class ChannelEpilogue:
    """`clamp(sums * scale + shift + addend, low, high)`, where each number is one for each channel, in float64."""

    scale: torch.Tensor = field(repr=False)
    shift: torch.Tensor = field(repr=False)
    low: torch.Tensor = field(repr=False)
    high: torch.Tensor = field(repr=False)

    def limits(self, requantize: Quantize) -> list[torch.Tensor]:
        """Its clamp and the rounding's together, in steps from the level of zero."""
        assert isinstance(requantize.inverse_scale, float) and isinstance(requantize.zero_point, int)
        least, most = requantize.low - requantize.zero_point, requantize.high - requantize.zero_point
        return [(each * requantize.inverse_scale).clamp(least, most).round() for each in (self.low, self.high)]


@dataclass(eq=False)
class QuantizedConvolution(Convolution):
    """Its image is levels, and its weight is in int8. It gives floats, unless it also does a tail and a `Quantize`."""

    qparams: QuantParams = field(kw_only=True)
    epilogue: ChannelEpilogue | None = field(default=None, kw_only=True)
    requantize: Quantize | None = field(default=None, kw_only=True, repr=False)
    addend: Buffer | None = field(default=None, kw_only=True)
    addend_qparams: QuantParams | None = field(default=None, kw_only=True)
    """None if the addend is floats."""

    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.requantize else torch.float32

    def reads(self) -> list[Buffer]:
        return [each for each in (self.image, self.addend) if each]
