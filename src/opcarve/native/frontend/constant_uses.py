"""Record which nodes of the decomposed graph read which constants. Calibration and verification run that graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from opcarve.common.torch_private.programs import start_of
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.program import Step
from opcarve.native.ir.steps import Convolution, MatMul, WeightedStep

_KEY_TAG = "opcarve_node_key"


@dataclass(frozen=True, eq=False, kw_only=True)
class ConstantUse:
    """A node that runs at run time and reads constants. A position counts the leaves of the node's arguments."""

    node: Node
    constants: dict[int, torch.Tensor]
    """The constants by their positions."""
    step: WeightedStep | None = None
    """The step that the node was lowered to, if that has a known weight."""
    weight_position: int | None = None
    input_position: int | None = None
    """The position of what the step multiplies by the weight, unless the lowering computed that from the arguments."""

    @property
    def key(self) -> int:
        """What `node_key` returns for the node."""
        return id(self.node)

    @property
    def is_plain_matrix(self) -> bool:
        """Whether the step's weight and input are the node's own arguments, give or take a transposition."""
        if self.step is None or self.weight_position is None or self.constants[self.weight_position].dim() != 2:
            return False
        return self.input_position is not None or not isinstance(self.step, MatMul)


def tag_node(node: Node) -> int:
    """Give a node a key that copies of it will share, and return the key."""
    node.meta[_KEY_TAG] = id(node)
    return id(node)


def node_key(node: Node) -> int | None:
    """Return the key that `tag_node` gave this node, or the node that this is a copy of."""
    return node.meta.get(_KEY_TAG)


def _input_position(step: WeightedStep, leaves: Sequence[Any]) -> int | None:
    if not isinstance(step, MatMul | Convolution):
        return None
    step_input = step.reads()[0]
    buffers = {position: leaf for position, leaf in enumerate(leaves) if isinstance(leaf, Buffer)}
    if same := [position for position, buffer in buffers.items() if buffer is step_input]:
        return same[-1]
    # A vector is multiplied as a matrix of one row.
    return next((position for position, buffer in buffers.items() if (1, *buffer.shape) == step_input.shape), None)


def _weight_position(step: WeightedStep, matrices: torch.Tensor, constants: dict[int, torch.Tensor]) -> int | None:
    candidates = [position for position, tensor in constants.items() if tensor.numel() == matrices.numel()]
    if isinstance(step, Convolution) and not candidates:
        # Each step of a transposed convolution takes only some of the taps.
        candidates = [position for position, tensor in constants.items() if tensor.dim() == step.filters.rank][-1:]
    return max(candidates, key=lambda position: start_of(constants[position]) == start_of(matrices), default=None)


def constant_use_of(node: Node, leaves: Sequence[Any], steps: Sequence[Step]) -> ConstantUse | None:
    """Return how a node uses the constants among its arguments' `leaves`, given the steps that it was lowered to."""
    constants = {position: leaf for position, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}
    if not constants:
        return None
    tag_node(node)
    for step in steps:
        if isinstance(step, WeightedStep) and (matrices := step.matrices()) is not None:
            return ConstantUse(
                node=node,
                constants=constants,
                step=step,
                weight_position=_weight_position(step, matrices, constants),
                input_position=_input_position(step, leaves),
            )
    return ConstantUse(node=node, constants=constants)
