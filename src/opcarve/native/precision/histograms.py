"""Chooses an activation's quantisation parameters, from a histogram of its values weighted by their importance.

A wide range rounds coarsely and a narrow one clips. Each value counts by the square of the gradient that reaches it
(sensitivity.py), so outliers are clipped only where the model can do without them.
"""

from dataclasses import dataclass, field

import torch

from opcarve.native.ir.quantization import MAX_CODE, QuantParams

UNIFORM_VARIANCE_DIVISOR = 12
"""Rounding to a step of `scale` has an error of variance `scale² / 12`."""
_DROPPED_BITS = 19
"""A float's bin is its sign, its exponent and four more bits. So no range has to be known before counting."""
_BINS_PER_OCTAVE = 16
_BINS_PER_SIGN = 2 ** (31 - _DROPPED_BITS)
_ENDS_TRIED = 3 * _BINS_PER_OCTAVE
"""How many bins an end of the range may move in from the extreme, which takes it to an eighth."""
_CLIPPING_PENALTY = 4
"""Errors of clipping all have one sign and so add up, and unseen inputs reach further than the samples."""
_IMPORTANCE_SMOOTHING = 0.5
"""How much of a value's importance is the tensor's mean, since one probe for each sample gives noisy gradients."""
_MIN_RANGE = 1e-30
_MIN_FACTOR = 1 / 8
"""A channel that the samples hardly stir keeps this share of the tensor's range, for other inputs."""


@dataclass(frozen=True)
class ActivationQuantisation:
    """An ActivationQuantisation is one way to quantise a tensor, with the error that it is estimated to cause."""

    qparams: QuantParams
    estimated_error: float
    factors: torch.Tensor | None = None
    """The equalisation factors: each channel is first divided by its own, and the weights that read it multiplied."""


@dataclass(eq=False)
class Histogram:
    """A Histogram gathers the values of a tensor whose second axis is channels, over all samples.

    Zero is always represented exactly, and so is given no importance.
    """

    by_bin: torch.Tensor = field(default_factory=lambda: torch.zeros(2 * _BINS_PER_SIGN, dtype=torch.float64))
    """The importance of the values in each bin, the negative ones first."""
    by_channel: torch.Tensor = field(default_factory=lambda: torch.zeros(()))
    """The importance of the values in each channel."""
    channel_min: torch.Tensor = field(default_factory=lambda: torch.tensor(torch.inf))
    channel_max: torch.Tensor = field(default_factory=lambda: torch.tensor(-torch.inf))

    def add(self, x: torch.Tensor, importance: torch.Tensor) -> None:
        """Count the elements of `x`, each with its own importance."""
        other_axes = [0, *range(2, x.dim())]
        self.channel_min = self.channel_min.minimum(x.amin(other_axes))
        self.channel_max = self.channel_max.maximum(x.amax(other_axes))
        counted = importance.lerp(importance.mean(), _IMPORTANCE_SMOOTHING).where(x != 0, 0)
        bins = (x.flatten().view(torch.int32) >> _DROPPED_BITS) + _BINS_PER_SIGN
        self.by_bin += torch.bincount(bins, counted.flatten(), minlength=len(self.by_bin))
        self.by_channel = self.by_channel + counted.sum(other_axes)

    @property
    def problem(self) -> str | None:
        """Why the tensor cannot be quantised, worded as a note on a weight that reads it."""
        if not self.channel_min.dim():
            return "no sample reaches it"
        extent = self.channel_max.max() - self.channel_min.min()
        if not extent.isfinite():
            return "the samples bring a NaN or an infinity to its input"
        return "the samples leave its input with no range" if extent < _MIN_RANGE else None

    def _qparams(self, low: torch.Tensor, high: torch.Tensor) -> QuantParams:
        scale = (high - low) / MAX_CODE
        return QuantParams(float(scale.float()), int((-low / scale).round()), self)

    def clipped(self) -> ActivationQuantisation:
        """Return the range with the least error of rounding and clipping together, for the channels as they are."""
        least, most = self.channel_min.min().item(), self.channel_max.max().item()
        bins = self.by_bin.nonzero()[:, 0]
        middle_bits = ((bins - _BINS_PER_SIGN) << _DROPPED_BITS) + 2 ** (_DROPPED_BITS - 1)
        values = middle_bits.int().view(torch.float32).double().clamp(least, most)
        importance = self.by_bin[bins]
        # The widest range comes first, and so wins where nothing has any importance.
        shrinkages = 2 ** (-torch.arange(_ENDS_TRIED, dtype=torch.float64) / _BINS_PER_OCTAVE)
        lows, highs = ((end * shrinkages).unique_consecutive() for end in (min(least, 0), max(most, 0)))
        low, high = torch.cartesian_prod(lows, highs).T
        clipping = (values - values.clamp(low[:, None], high[:, None])).square() @ importance
        rounding = ((high - low) / MAX_CODE).square() / UNIFORM_VARIANCE_DIVISOR * importance.sum()
        best = (rounding + _CLIPPING_PENALTY * clipping).argmin()
        return ActivationQuantisation(self._qparams(low[best], high[best]), float(rounding[best] + clipping[best]))

    def equalised(self) -> ActivationQuantisation:
        """Return the whole range after channel equalisation.

        Each channel goes half of the way to the widest one's range, as a ratio. The weights go the other half.
        """
        magnitudes = self.channel_max.maximum(-self.channel_min)
        factors = (magnitudes / magnitudes.max()).sqrt().clamp(min=_MIN_FACTOR)
        low = (self.channel_min / factors).min().clamp(max=0)
        high = (self.channel_max / factors).max().clamp(min=0)
        qparams = self._qparams(low.double(), high.double())
        error = float((factors * qparams.scale).square() @ self.by_channel) / UNIFORM_VARIANCE_DIVISOR
        return ActivationQuantisation(qparams, error, factors)
