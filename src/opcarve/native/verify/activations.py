"""Round the reference's activations to the levels that the build took, as long as those are right (see rounded.py)."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from opcarve.common.compare import RTOL
from opcarve.native.frontend.constant_uses import node_key
from opcarve.native.frontend.quantization_points import QuantizationPoint
from opcarve.native.ir.buffers import Buffer


@dataclass(frozen=True)
class _Taker:
    rounding: QuantizationPoint
    stored_codes: Iterator[torch.Tensor] | None
    """The build's levels, each time that it wrote them. None where its steps cannot be watched."""

    def levels(self, steps: torch.Tensor, zero_point: torch.Tensor | int, low: int, high: int) -> torch.Tensor:
        """For values that are `steps` away from the level `zero_point`. In float64 they are only clamped."""
        exact = (steps + zero_point).nan_to_num(low).clamp(low, high)
        nearest = (steps.round() + zero_point).nan_to_num(low).clamp(low, high)
        if self.stored_codes is None:
            return exact if steps.dtype == torch.float64 else nearest
        # A build that took another branch has none, or those of another size.
        stored_codes = next(self.stored_codes, None)
        if stored_codes is None or stored_codes.numel() != steps.numel():
            return nearest
        step = self.rounding.step
        taken = (stored_codes.mT if step.codes_transposed else stored_codes).reshape(steps.shape).to(steps.dtype) - (
            step.low - low
        )
        size = steps.nan_to_num(0, 0, 0)
        allowed = 0.5 + RTOL["float32"] * (size.abs() + size.square().mean().sqrt())
        return torch.where((taken - exact).abs() <= allowed, taken, nearest)

    def calibrated(self, x: torch.Tensor) -> torch.Tensor:
        step = self.rounding.step
        assert isinstance(step.inverse_scale, float) and isinstance(step.zero_point, int)
        factors = self.rounding.factors
        inverse_scale = step.inverse_scale / (1 if factors is None else factors.view(-1, *[1] * (x.dim() - 2)))
        return (self.levels(x * inverse_scale, step.zero_point, step.low, step.high) - step.zero_point) / inverse_scale

    def own(self, arguments: Sequence[Any], result: torch.Tensor) -> torch.Tensor:
        x, inverse_scale, zero_point, low, high, _ = arguments
        levels = self.levels(x * inverse_scale, zero_point, low, high)
        return levels.to(result.dtype) if torch.equal(levels, levels.round()) else levels


class LevelChanges:
    """For one pass of the exported programs."""

    def __init__(
        self,
        quantization_points: Sequence[QuantizationPoint],
        stored_codes: Mapping[Buffer, Sequence[torch.Tensor]] | None,
    ) -> None:
        self._takers: dict[tuple[int | None, str], _Taker] = {}
        for each in quantization_points:
            own = (
                None
                if stored_codes is None
                else iter(stored_codes.get(each.step.stored_codes, ()) if each.step.stored_codes else ())
            )
            self._takers[node_key(each.node), each.place] = _Taker(each, own)

    def arguments(self, node: Node, leaves: list[Any]) -> list[Any]:
        taker = self._takers.get((node_key(node), "argument"))
        return [taker.calibrated(leaves[0]), *leaves[1:]] if taker else leaves

    def result(self, node: Node, arguments: Sequence[Any], result: Any) -> Any:
        if taker := self._takers.get((node_key(node), "own")):
            return taker.own(arguments, result)
        taker = self._takers.get((node_key(node), "result"))
        return taker.calibrated(result) if taker else result
