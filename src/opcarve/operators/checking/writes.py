"""The buffers and inputs that a model writes to, and the lines that do it, for gaps that come from its state."""

from dataclasses import replace

from torch.export.graph_signature import OutputKind
from torch.fx import Node

from opcarve.capture.graph.calls import Call, written_nodes
from opcarve.capture.graph.signature import changed_placeholders, user_inputs
from opcarve.capture.model import Captured
from opcarve.capture.sites import is_model_code
from opcarve.common.records.verdicts import Gap, Site
from opcarve.common.torch_private.graphs import OpOverload, aliased_arguments
from opcarve.errors import listed


def _base(node: Node) -> Node:
    """The tensor that a view, or the result of an in-place call, shares its memory with."""
    while node.all_input_nodes and (not isinstance(node.target, OpOverload) or aliased_arguments(node.target)):
        node = node.all_input_nodes[0]
    return node


def _site(call: Call, calls: dict[Node, Call]) -> Site:
    """An assignment such as `self.h = new` leaves a store with no line, so the line of the new value stands for it."""
    stored = calls.get(call.node.all_input_nodes[-1])
    has_line = call.site.file is not None and is_model_code(call.site.file)
    return call.site if has_line or stored is None else stored.site


def write_sites(model: Captured) -> dict[Node, list[Site]]:
    """For each placeholder that a call of the model changes, the lines that write to it."""
    program, calls = model.program, {call.node: call for call in model.calls}
    changed = changed_placeholders(program)
    placeholders = program.graph.find_nodes(op="placeholder")
    sites: dict[Node, list[Site]] = {node: [] for node in placeholders if node in changed}
    for call in model.calls:
        for written in written_nodes(call.node):
            sites.get(_base(written), []).append(_site(call, calls))
    # A program that was made functional returns the new values instead.
    specs = program.graph_signature
    by_name = {spec.target or spec.arg.name: node for spec, node in zip(specs.input_specs, placeholders, strict=True)}
    for spec, node in zip(specs.output_specs, program.graph.output_node().args[0], strict=True):
        if spec.kind is not OutputKind.USER_OUTPUT and spec.target in by_name and node in calls:
            sites[by_name[spec.target]].append(calls[node].site)
    return sites


def with_state(gap: Gap, model: Captured) -> Gap:
    """A wrong result of a whole model that writes to its buffers or inputs, with their names and those lines."""
    sites, program = write_sites(model), model.program
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    names = {node: spec.target or node.name for node, spec in pairs if node in sites}
    words = set(gap.reason.replace(",", " ").replace(";", " ").split())
    if named := [node for node, name in names.items() if name in words]:
        return replace(gap, sites=tuple(dict.fromkeys(site for node in named for site in sites[node])))
    state = [node for node in names if node not in user_inputs(program)]
    if not state:
        return gap
    lines = tuple(dict.fromkeys(site for node in state for site in sites[node]))
    if "freezes" in words:  # It names the Python attributes that these buffers stand for.
        return replace(gap, sites=lines)
    reason = f"{gap.reason}; the model keeps state in {listed([names[node] for node in state])}"
    return replace(gap, reason=reason, sites=lines)
