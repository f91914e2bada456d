"""Round the reference's activations to the levels that the build took, as long as those are right (see rounded.py)."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from opcarve.common.compare import RTOL
from opcarve.native.frontend.readings import key_of
from opcarve.native.frontend.roundings import Rounding
from opcarve.native.ir.buffers import Buffer


@dataclass(frozen=True)
class _Taker:
    rounding: Rounding
    held: Iterator[torch.Tensor] | None
    """The build's levels, each time that it wrote them. None where its steps cannot be watched."""

    def levels(self, steps: torch.Tensor, zero: torch.Tensor | int, low: int, high: int) -> torch.Tensor:
        """For values that are `steps` away from the level `zero`. In float64 they are only clamped."""
        exact = (steps + zero).nan_to_num(low).clamp(low, high)
        nearest = (steps.round() + zero).nan_to_num(low).clamp(low, high)
        if self.held is None:
            return exact if steps.dtype == torch.float64 else nearest
        # A build that took another branch has none, or those of another size.
        held = next(self.held, None)
        if held is None or held.numel() != steps.numel():
            return nearest
        step = self.rounding.step
        taken = (held.mT if step.held_transposed else held).reshape(steps.shape).to(steps.dtype) - (step.low - low)
        size = steps.nan_to_num(0, 0, 0)
        allowed = 0.5 + RTOL["float32"] * (size.abs() + size.square().mean().sqrt())
        return torch.where((taken - exact).abs() <= allowed, taken, nearest)

    def calibrated(self, x: torch.Tensor) -> torch.Tensor:
        step = self.rounding.step
        assert isinstance(step.inverse, float) and isinstance(step.zero, int)
        factors = self.rounding.factors
        inverse = step.inverse / (1 if factors is None else factors.view(-1, *[1] * (x.dim() - 2)))
        return (self.levels(x * inverse, step.zero, step.low, step.high) - step.zero) / inverse

    def own(self, arguments: Sequence[Any], result: torch.Tensor) -> torch.Tensor:
        x, inverse, zero, low, high, _ = arguments
        levels = self.levels(x * inverse, zero, low, high)
        return levels.to(result.dtype) if torch.equal(levels, levels.round()) else levels


class LevelChanges:
    """For one pass of the exported programs."""

    def __init__(self, roundings: Sequence[Rounding], held: Mapping[Buffer, Sequence[torch.Tensor]] | None) -> None:
        self._takers: dict[tuple[int | None, str], _Taker] = {}
        for each in roundings:
            own = None if held is None else iter(held.get(each.step.held, ()) if each.step.held else ())
            self._takers[key_of(each.node), each.place] = _Taker(each, own)

    def arguments(self, node: Node, leaves: list[Any]) -> list[Any]:
        taker = self._takers.get((key_of(node), "argument"))
        return [taker.calibrated(leaves[0]), *leaves[1:]] if taker else leaves

    def result(self, node: Node, arguments: Sequence[Any], result: Any) -> Any:
        if taker := self._takers.get((key_of(node), "own")):
            return taker.own(arguments, result)
        taker = self._takers.get((key_of(node), "result"))
        return taker.calibrated(result) if taker else result
