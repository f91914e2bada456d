"""Record where in the decomposed graph a build quantises activations, so that verification can do the same."""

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
    """A `Quantize` step, and the node of the decomposed graph at which it takes effect."""

    node: Node
    step: Quantize
    place: Literal["own", "argument", "result"]
    """With "own", the node is the model's own quantise operator. Otherwise calibration added the step, on the node's
    first argument or on its result."""
    factors: torch.Tensor | None = None
    """What channel equalisation divides each channel by, before it is quantised."""

    def __post_init__(self) -> None:
        tag_node(self.node)


def model_quantization_points(node: Node, steps: Sequence[Step]) -> list[QuantizationPoint]:
    """Return a point for each `Quantize` among the steps that a node was lowered to."""
    return [QuantizationPoint(node=node, step=step, place="own") for step in steps if isinstance(step, Quantize)]
