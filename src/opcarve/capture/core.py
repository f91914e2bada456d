"""What really runs in a call of a program, decomposed or not, and on which dtypes."""

import torch

from opcarve.capture.graph.calls import Call, op_name
from opcarve.capture.sources.saved_graph import WRAPPERS
from opcarve.common.compare import dtype_name
from opcarve.common.torch_private.graphs import OpOverload, pytree


def inner_op(call: Call) -> str:
    """Decomposing wraps an operator that has side effects; this is the one that really runs."""
    wrapped = [each for each in call.node.args if isinstance(each, OpOverload)] if call.op in WRAPPERS else []
    return op_name(wrapped[0]) if wrapped else call.op


def dtypes_of(call: Call) -> list[str]:
    """The dtypes of the tensors that a call takes and gives."""
    values = pytree.tree_leaves([node.meta.get("val") for node in (*call.node.all_input_nodes, call.node)])
    return sorted({dtype_name(value) for value in values if isinstance(value, torch.Tensor)})
