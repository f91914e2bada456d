"""Where in the decomposed graph a build rounds activations to levels. Verification rounds them alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch.fx import Node

from opcarve.native.frontend.constant_uses import tag_node
from opcarve.native.ir.program import Step
from opcarve.native.ir.quantization import Quantize


@dataclass(frozen=True, kw_only=True)
class QuantizationPoint:
    node: Node
    step: Quantize
    place: Literal["own", "argument", "result"]
    """The node is the model's own rounding; or calibration rounds its first argument, or its result."""
    factors: torch.Tensor | None = None
    """What calibration first divides each channel by."""

    def __post_init__(self) -> None:
        tag_node(self.node)


def model_quantization_points(node: Node, steps: Sequence[Step]) -> list[QuantizationPoint]:
    """`steps` are what the node's lowering added."""
    return [QuantizationPoint(node=node, step=step, place="own") for step in steps if isinstance(step, Quantize)]
