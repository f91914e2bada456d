"""Chooses which steps of a bfloat16 build multiply in bfloat16, and do not only store their weights so.

Verification must round what the build rounds. So a step qualifies only if its input is an argument of a node.
"""

from collections.abc import Mapping

import torch
from torch.fx import Node

from opcarve.native.frontend.constant_uses import ConstantUse, tag_node
from opcarve.native.frontend.lower import Lowered
from opcarve.native.ir.program import AttentionBuffers
from opcarve.native.ir.steps import Attention, Embedding
from opcarve.native.ir.weights import Weights
from opcarve.native.kernels.formats.bfloat16_pairs import BFLOAT16_PAIRS

_MIN_ADVISED_ELEMENTS = 1_000_000
"""A model with fewer weights to multiply than this gains too little from bfloat16 to be told of it."""


def advice_for_float32(weights: Weights) -> tuple[str, ...]:
    """Say what `--precision bfloat16` would offer a float32 build, on a CPU that multiplies it faster."""
    eligible = sum(weight.tensor.numel() for weight in weights if BFLOAT16_PAIRS.takes(weight))
    if eligible < _MIN_ADVISED_ELEMENTS:
        return ()
    share = eligible / sum(weight.tensor.numel() for weight in weights)
    return (
        "this CPU multiplies bfloat16 up to twice as fast as float32; --precision bfloat16 would use it for "
        f"{share:.0%} of the weights and halve their size, by keeping 8 significant bits of each number",
    )


def _is_whole_node(use: ConstantUse) -> bool:
    """Return whether the step multiplies an argument of its node, and is the node's only product."""
    if use.step is None or use.step.weight is None or use.input_position is None:
        return False
    sizes = [constant.numel() for constant in use.constants.values() if constant.dim() > 1]
    return sizes == [use.step.weight.tensor.numel()]


def _attention_gains(step: Attention, node: Node) -> bool:
    """Return whether an attention step is faster in bfloat16.

    It is not with a KV cache in float16, which is read where it lies, nor with one query, which waits for memory.
    """
    if node.target is not torch.ops.aten.scaled_dot_product_attention.default:
        return False
    *_, queries, depth = step.query.shape
    is_float32 = all(x.dtype == torch.float32 and x.count != 0 for x in (step.query, step.key, step.value))
    return is_float32 and queries != 1 and isinstance(depth, int) and depth % 2 == 0 and step.scale > 0


def multiply_in_bfloat16(graphs: Mapping[str, Lowered], weights: Weights) -> None:
    """Move the products and the attention steps that qualify to the drivers that multiply bfloat16."""
    verifiable = {use.step for lowered in graphs.values() for use in lowered.constant_uses if _is_whole_node(use)}
    for weight in weights:
        is_bfloat16 = weight.format is not None and weight.format.dtype == torch.bfloat16
        inputs_are_arguments = all(step in verifiable for step in weight.readers if not isinstance(step, Embedding))
        if is_bfloat16 and inputs_are_arguments and BFLOAT16_PAIRS.takes(weight):
            weight.format = BFLOAT16_PAIRS
    for lowered in graphs.values():
        if lowered.program.is_batch_invariant:
            continue
        for step in lowered.program.steps:
            # Attention that the model spells out in small operators has no node of its own.
            if isinstance(step, Attention) and (node := lowered.nodes.get(step.out)) and _attention_gains(step, node):
                step.in_bfloat16 = lowered.program.bfloat16_attention[tag_node(node)] = AttentionBuffers()
