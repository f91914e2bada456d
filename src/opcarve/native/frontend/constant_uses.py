"""Which nodes of the decomposed graph read which constants. Calibration and verification run that graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.program import Step
from opcarve.native.ir.steps import Convolution, MatMul, WeightedStep

_TAG = "opcarve_reading"


@dataclass(frozen=True, eq=False, kw_only=True)
class ConstantUse:
    """A node that runs at run time and reads constants. A place counts the leaves of its arguments."""

    node: Node
    constants: dict[int, torch.Tensor]
    step: WeightedStep | None
    """What it was lowered to, if that has a known weight."""
    weight_position: int | None
    input_position: int | None
    """Of what the step multiplies by the weight, unless the lowering computed that from the arguments."""

    @property
    def key(self) -> int:
        return id(self.node)

    @property
    def is_plain_matrix(self) -> bool:
        """Whether the step's weight and input are the node's own arguments, give or take a transposition."""
        if self.step is None or self.weight_position is None or self.constants[self.weight_position].dim() != 2:
            return False
        return self.input_position is not None or not isinstance(self.step, MatMul)


def tag_node(node: Node) -> int:
    """Give the node its key, and return that."""
    node.meta[_TAG] = id(node)
    return id(node)


def node_key(node: Node) -> int | None:
    """The `key` of the node's reading, which also holds for a copy of the node."""
    return node.meta.get(_TAG)


def _input_place(step: WeightedStep, leaves: Sequence[Any]) -> int | None:
    if not isinstance(step, MatMul | Convolution):
        return None
    buffers = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, Buffer)}
    wanted = step.reads()[0]
    same = [place for place, buffer in buffers.items() if buffer is wanted]
    as_one_row = [place for place, buffer in buffers.items() if (1, *buffer.shape) == wanted.shape]
    return same[-1] if same else next(iter(as_one_row), None)


def constant_use_of(node: Node, leaves: Sequence[Any], steps: Sequence[Step]) -> ConstantUse | None:
    """`leaves` are the node's arguments, and `steps` what its lowering added."""
    constants = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}
    if not constants:
        return None
    tag_node(node)
    for step in steps:
        if isinstance(step, WeightedStep) and (matrices := step.matrices()) is not None:
            fitting = [place for place, each in constants.items() if each.numel() == matrices.numel()]
            if isinstance(step, Convolution) and not fitting:  # A transposed one's steps each take some of the taps.
                fitting = [place for place, each in constants.items() if each.dim() == step.filters.rank][-1:]
            place = max(fitting, key=lambda place: constants[place].data_ptr() == matrices.data_ptr(), default=None)
            source = _input_place(step, leaves)
            return ConstantUse(node=node, constants=constants, step=step, weight_position=place, input_position=source)
    return ConstantUse(node=node, constants=constants, step=None, weight_position=None, input_position=None)
