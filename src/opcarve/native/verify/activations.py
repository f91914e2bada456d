"""Quantises the reference's activations to the codes that the build took, wherever those are right (see rounded.py)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from opcarve.common.compare import RTOL
from opcarve.native.frontend.constant_uses import node_key
from opcarve.native.frontend.quantization_points import QuantizationPoint
from opcarve.native.verify.observing import Recorded


@dataclass(frozen=True)
class _Quantiser:
    """A _Quantiser stands for one quantisation point in the reference."""

    point: QuantizationPoint
    recorded: Iterator[torch.Tensor] | None
    """The build's codes, each time that it wrote them. None where its steps cannot be observed."""

    def _codes(self, scaled: torch.Tensor, zero_point: torch.Tensor | int, low: int, high: int) -> torch.Tensor:
        """Return the codes of values that are already divided by the scale.

        With no record of the build's, a run in float64 only clamps them, since it stands for the unrounded result.
        """
        exact = (scaled + zero_point).nan_to_num(low).clamp(low, high)
        nearest = (scaled.round() + zero_point).nan_to_num(low).clamp(low, high)
        if self.recorded is None:
            return exact if scaled.dtype == torch.float64 else nearest
        # A build that took another branch has no record, or one of another size.
        stored = next(self.recorded, None)
        if stored is None or stored.numel() != scaled.numel():
            return nearest
        step = self.point.step
        if step.codes_transposed:
            stored = stored.mT
        builds = stored.reshape(scaled.shape).to(scaled.dtype) - (step.low - low)  # The build shifts int8 to uint8.
        finite = scaled.nan_to_num(0, 0, 0)
        allowed = 0.5 + RTOL["float32"] * (finite.abs() + finite.square().mean().sqrt())
        return torch.where((builds - exact).abs() <= allowed, builds, nearest)

    def fake_quantise(self, x: torch.Tensor) -> torch.Tensor:
        """Return `x` quantised and dequantised again, at a point that calibration added."""
        step, factors = self.point.step, self.point.factors
        assert isinstance(step.inverse_scale, float) and isinstance(step.zero_point, int)
        inverse_scale = step.inverse_scale / (1 if factors is None else factors.view(-1, *[1] * (x.dim() - 2)))
        return (self._codes(x * inverse_scale, step.zero_point, step.low, step.high) - step.zero_point) / inverse_scale

    def quantise(self, arguments: Sequence[Any], result: torch.Tensor) -> torch.Tensor:
        """Return the codes in place of the `result` of one of the model's own quantising nodes."""
        x, inverse_scale, zero_point, low, high, _ = arguments
        codes = self._codes(x * inverse_scale, zero_point, low, high)
        return codes.to(result.dtype) if torch.equal(codes, codes.round()) else codes


class QuantizationHooks:
    """QuantizationHooks applies every quantisation point, during one pass of the exported programs."""

    def __init__(self, points: Sequence[QuantizationPoint], recorded: Recorded | None) -> None:
        self._quantisers: dict[tuple[int | None, str], _Quantiser] = {}
        for point in points:
            buffer, codes = point.step.stored_codes, None
            if recorded is not None:
                codes = iter(recorded.get(buffer, ()) if buffer else ())
            self._quantisers[node_key(point.node), point.place] = _Quantiser(point, codes)

    def arguments(self, node: Node, leaves: list[Any]) -> list[Any]:
        quantiser = self._quantisers.get((node_key(node), "argument"))
        return [quantiser.fake_quantise(leaves[0]), *leaves[1:]] if quantiser else leaves

    def result(self, node: Node, arguments: Sequence[Any], result: Any) -> Any:
        if quantiser := self._quantisers.get((node_key(node), "own")):
            return quantiser.quantise(arguments, result)
        quantiser = self._quantisers.get((node_key(node), "result"))
        return quantiser.fake_quantise(result) if quantiser else result
