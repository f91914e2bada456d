"""The grid that costs a tensor the least, from how its values are spread and how much each of them matters.

A wide grid rounds coarsely and a narrow one clips. Each value counts by the square of the gradient that reaches it
(sensitivity.py), so outliers are clipped only where the model can do without them.
"""

from dataclasses import dataclass, field

import torch

from opcarve.native.ir.quantization import MAX_CODE, QuantParams

_DROPPED_BITS = 19
"""A float's bin is its sign, its exponent and four more bits. So no range has to be known before counting."""
_BINS_OF_A_SIGN = 2 ** (31 - _DROPPED_BITS)
_ENDS_TRIED = 48
"""How many bins an end of the grid may move in from the extreme: to an eighth."""
CLIPPING_FACTOR = 4
"""Errors of clipping all have one sign and so add up, and unseen inputs reach further than the samples."""
EVEN_SHARE = 0.5
"""How much of a value's importance is the tensor's mean, since one probe a sample gives noisy gradients."""
SMALLEST_RANGE = 1e-30
SMALLEST_FACTOR = 1 / 8
"""A channel that the samples hardly stir keeps this share of the tensor's range, for other inputs."""


@dataclass(frozen=True)
class Choice:
    qparams: QuantParams
    estimated_error: float
    factors: torch.Tensor | None = None
    """What each channel is divided by first, and the weights that read it multiplied by."""


def _grid(low: torch.Tensor, high: torch.Tensor) -> QuantParams:
    scale = (high - low) / MAX_CODE
    return QuantParams(float(scale.float()), int((-low / scale).round()))


@dataclass(eq=False)
class Spread:
    """Of a tensor whose second axis is channels. Zero is always a level, and so has no importance."""

    by_bin: torch.Tensor = field(default_factory=lambda: torch.zeros(2 * _BINS_OF_A_SIGN, dtype=torch.float64))
    """The importance of the values in each bin, the negative ones first."""
    by_channel: torch.Tensor = field(default_factory=lambda: torch.zeros(()))
    least: torch.Tensor = field(default_factory=lambda: torch.tensor(torch.inf))
    most: torch.Tensor = field(default_factory=lambda: torch.tensor(-torch.inf))
    """Of each channel."""

    def add(self, x: torch.Tensor, importance: torch.Tensor) -> None:
        others = [0, *range(2, x.dim())]
        self.least, self.most = self.least.minimum(x.amin(others)), self.most.maximum(x.amax(others))
        counted = importance.lerp(importance.mean(), EVEN_SHARE).where(x != 0, 0)
        bins = (x.flatten().view(torch.int32) >> _DROPPED_BITS) + _BINS_OF_A_SIGN
        self.by_bin += torch.bincount(bins, counted.flatten(), minlength=len(self.by_bin))
        self.by_channel = self.by_channel + counted.sum(others)

    @property
    def problem(self) -> str | None:
        if not self.least.dim():
            return "no sample reaches it"
        if not (extent := self.most.max() - self.least.min()).isfinite():
            return "the samples bring a NaN or an infinity to its input"
        return "the samples leave its input with no range" if extent < SMALLEST_RANGE else None

    def clipped(self) -> Choice:
        """The best grid for the channels as they are."""
        bins, least, most = self.by_bin.nonzero()[:, 0], self.least.min().item(), self.most.max().item()
        middles = ((bins - _BINS_OF_A_SIGN << _DROPPED_BITS) + 2 ** (_DROPPED_BITS - 1)).int().view(torch.float32)
        values, importance = middles.double().clamp(least, most), self.by_bin[bins]
        shares = 2 ** (-torch.arange(_ENDS_TRIED, dtype=torch.float64) / 16)
        # The widest comes first, and so wins where nothing has any importance.
        low, high = torch.cartesian_prod(
            *((end * shares).unique_consecutive() for end in (min(least, 0), max(most, 0)))
        ).T
        clipped = (values - values.clamp(low[:, None], high[:, None])).square() @ importance
        rounded = ((high - low) / MAX_CODE).square() / 12 * importance.sum()
        best = (rounded + CLIPPING_FACTOR * clipped).argmin()
        return Choice(_grid(low[best], high[best]), float(rounded[best] + clipped[best]))

    def evened(self) -> Choice:
        """Each channel goes half of the way to the widest one's range, as a ratio. The weights go the other half."""
        sizes = self.most.maximum(-self.least)
        factors = (sizes / sizes.max()).sqrt().clamp(min=SMALLEST_FACTOR)
        qparams = _grid(
            (self.least / factors).min().clamp(max=0).double(), (self.most / factors).max().clamp(min=0).double()
        )
        return Choice(qparams, float((factors * qparams.scale).square() @ self.by_channel) / 12, factors)
