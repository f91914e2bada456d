"""This module records the values that every call receives when a program runs in eager PyTorch."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node, map_arg

from opcarve.capture.eager.runs import clone_tensors
from opcarve.capture.graph.calls import bodies, mutates, op_name, overwritten_nodes
from opcarve.capture.graph.signature import user_inputs, weights
from opcarve.common.torch_private.graphs import pytree
from opcarve.errors import InputError, cause_of

Recording = dict[Node, dict[Node, Any]]
"""A recording maps a node to the values that its operands had when it ran."""


def is_uninitialised(node: Node) -> bool:
    """Return whether a call allocates a tensor without filling it."""
    return op_name(node.target).startswith(("aten::empty", "aten::new_empty"))


class RecordingError(InputError):
    """The call at `node` failed while the program was recorded."""

    def __init__(self, node: Node, error: Exception) -> None:
        super().__init__(cause_of(error))
        self.node = node


def _body_inputs(body: GraphModule, operands: list[Any]) -> list[Any]:
    """Return what control flow passes to a body: its last operands, or for `map` and `scan` a row of some."""
    placeholders = body.graph.find_nodes(op="placeholder")
    passed = operands[len(operands) - len(placeholders) :]
    return [
        value[0] if isinstance(value, torch.Tensor) and value.dim() > node.meta["val"].dim() else value
        for node, value in zip(placeholders, passed, strict=True)
    ]


def _run(module: GraphModule, values: dict[Node, Any], recording: Recording) -> None:
    """Run a graph from the `values` of its placeholders, and add its calls to the recording."""
    writes_in_place = mutates(module)

    def preserved(value: Any) -> Any:
        return clone_tensors(value) if writes_in_place and not _is_parameter(value) else value

    for node in module.graph.nodes:
        if node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(module)
        if node.op != "call_function":
            continue
        recording[node] = {operand: preserved(values[operand]) for operand in node.all_input_nodes}
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        for body in bodies(node):
            # A branch that these inputs do not take may not work on them; what it reached is still recorded.
            with suppress(Exception):
                inputs = clone_tensors(_body_inputs(body, pytree.tree_leaves(args)))
                _run(body, dict(zip(body.graph.find_nodes(op="placeholder"), inputs, strict=True)), recording)
        try:
            values[node] = node.target(*args, **kwargs)
        except Exception as error:
            raise RecordingError(node, error) from error
        if is_uninitialised(node):
            values[node].zero_()


def _is_parameter(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter)


def record_values(program: ExportedProgram, leaves: Sequence[Any]) -> Recording:
    """Run the program on copies of its inputs and state. Random calls are seeded, so a repeat records the same."""
    overwritten = overwritten_nodes(program.graph_module)
    values = {
        node: value if _is_parameter(value) and node not in overwritten else clone_tensors(value)
        for node, value in (*weights(program).items(), *zip(user_inputs(program), leaves, strict=True))
    }
    recording: Recording = {}
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        _run(program.graph_module, values, recording)
    return recording
