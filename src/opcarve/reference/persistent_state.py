"""The buffers through which one call of a model changes the answers of a later one."""

from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from opcarve.capture.graph.calls import op_name
from opcarve.capture.graph.signature import state_of, user_outputs

_OVERWRITES = ("aten::copy", "aten::fill.Scalar", "aten::fill.Tensor", "aten::zero")
"""These take only the shape of their first argument."""


def persistent_state(program: ExportedProgram) -> list[str]:
    """The names of those that a call writes, and whose earlier values reach its outputs."""
    if not state_of(program):
        return []
    functional = program.run_decompositions({})
    read: set[Node] = set()
    waiting = [each for each in user_outputs(functional) if isinstance(each, Node)]
    while waiting:
        if (node := waiting.pop()) not in read:
            read.add(node)
            waiting += node.all_input_nodes[1:] if op_name(node.target) in _OVERWRITES else node.all_input_nodes
    signature = functional.graph_signature
    kinds = OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION
    written = {spec.target for spec in signature.output_specs if spec.kind not in kinds}
    inputs = zip(functional.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    return [spec.target for node, spec in inputs if spec.target and spec.target in written and node in read]
