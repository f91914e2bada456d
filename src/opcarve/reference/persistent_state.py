"""This module finds the buffers through which one call of a model changes the results of a later one."""

from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from opcarve.capture.graph.calls import op_name
from opcarve.capture.graph.signature import placeholder_specs, state_of, user_outputs

_OVERWRITES = ("aten::copy", "aten::fill.Scalar", "aten::fill.Tensor", "aten::zero")
"""These take only the shape of their first argument."""


def _nodes_reaching_outputs(program: ExportedProgram) -> set[Node]:
    """Return the nodes of a functional program whose values its outputs depend on."""
    reached: set[Node] = set()
    pending = [output for output in user_outputs(program) if isinstance(output, Node)]
    while pending:
        node = pending.pop()
        if node not in reached:
            reached.add(node)
            pending += node.all_input_nodes[1:] if op_name(node.target) in _OVERWRITES else node.all_input_nodes
    return reached


def persistent_state(program: ExportedProgram) -> list[str]:
    """Return the names of the buffers that a call writes, and whose earlier values reach its outputs."""
    if not state_of(program):
        return []
    functional = program.run_decompositions({})
    read = _nodes_reaching_outputs(functional)
    user_kinds = OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION
    written = {spec.target for spec in functional.graph_signature.output_specs if spec.kind not in user_kinds}
    return [
        spec.target
        for node, spec in placeholder_specs(functional)
        if spec.target and spec.target in written and node in read
    ]
