"""Where in the decomposed graph a build rounds activations to levels. Verification rounds them alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch.fx import Node

from opcarve.native.frontend.readings import tag
from opcarve.native.ir.levels import Quantize
from opcarve.native.ir.program import Step


@dataclass(frozen=True, kw_only=True)
class Rounding:
    node: Node
    step: Quantize
    place: Literal["own", "argument", "result"]
    """The node is the model's own rounding; or calibration rounds its first argument, or its result."""
    factors: torch.Tensor | None = None
    """What calibration first divides each channel by."""

    def __post_init__(self) -> None:
        tag(self.node)


def own_roundings(node: Node, steps: Sequence[Step]) -> list[Rounding]:
    """`steps` are what the node's lowering added."""
    return [Rounding(node=node, step=step, place="own") for step in steps if isinstance(step, Quantize)]
