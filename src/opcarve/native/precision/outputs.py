"""Tells what kind of result each output of an entry is, such as logits or features."""

from torch.export.graph_signature import OutputKind
from torch.fx import Node

from opcarve.native.frontend.lower import Lowered
from opcarve.native.frontend.signature import describe
from opcarve.reference.quality import Kind, kind_of
from opcarve.runtime import trees


def output_kinds(lowered: Lowered) -> dict[str, tuple[Node, Kind]]:
    """Return each tensor output's node in the decomposed graph, and its kind, by the output's name."""
    program = lowered.decomposed
    results = zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True)
    nodes = [node for spec, node in results if spec.kind is OutputKind.USER_OUTPUT]
    leaves = zip(trees.leaves(describe([lowered]).result), nodes, strict=True)
    return {name: (node, kind_of(name, node)) for (leaf, name), node in leaves if leaf == "tensor"}
