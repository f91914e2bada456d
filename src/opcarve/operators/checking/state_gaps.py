"""Gives a gap that comes from a model's state the buffers and inputs that it writes to, and the lines that do it."""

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
    """Return the tensor that a view, or the result of an in-place call, shares its memory with."""
    while node.all_input_nodes and (not isinstance(node.target, OpOverload) or aliased_arguments(node.target)):
        node = node.all_input_nodes[0]
    return node


def _site_of_write(write: Call, calls: dict[Node, Call]) -> Site:
    """Return the line of a write. An assignment such as `self.h = new` has none, and gets that of the new value."""
    producer = calls.get(write.node.all_input_nodes[-1])
    has_line = write.site.file is not None and is_model_code(write.site.file)
    return write.site if has_line or producer is None else producer.site


def _write_sites(model: Captured) -> dict[Node, list[Site]]:
    """Return the lines that write to each placeholder that a call of the model changes."""
    program = model.program
    calls = {call.node: call for call in model.calls}
    changed = changed_placeholders(program)
    placeholders = program.graph.find_nodes(op="placeholder")
    sites: dict[Node, list[Site]] = {node: [] for node in placeholders if node in changed}
    for call in model.calls:
        for base in map(_base, written_nodes(call.node)):
            if base in sites:
                sites[base].append(_site_of_write(call, calls))
    # A program that was made functional returns the new values instead.
    signature = program.graph_signature
    inputs = zip(signature.input_specs, placeholders, strict=True)
    by_name = {spec.target or spec.arg.name: node for spec, node in inputs}
    for spec, node in zip(signature.output_specs, program.graph.output_node().args[0], strict=True):
        if spec.kind is not OutputKind.USER_OUTPUT and spec.target in by_name and node in calls:
            sites[by_name[spec.target]].append(calls[node].site)
    return sites


def with_state_sites(gap: Gap, model: Captured) -> Gap:
    """Add to a wrong result of a whole model the lines that write to what it names, or else to the model's buffers."""
    program = model.program
    sites = _write_sites(model)

    def sites_of(nodes: list[Node]) -> tuple[Site, ...]:
        return tuple(dict.fromkeys(site for node in nodes for site in sites[node]))

    inputs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    names = {node: spec.target or node.name for node, spec in inputs if node in sites}
    words = set(gap.reason.replace(",", " ").replace(";", " ").split())
    if mentioned := [node for node, name in names.items() if name in words]:
        return replace(gap, sites=sites_of(mentioned))
    buffers = [node for node in names if node not in user_inputs(program)]
    if not buffers:
        return gap
    if "freezes" in words:  # It names the Python attributes that these buffers stand for.
        return replace(gap, sites=sites_of(buffers))
    reason = f"{gap.reason}; the model keeps state in {listed([names[node] for node in buffers])}"
    return replace(gap, reason=reason, sites=sites_of(buffers))
