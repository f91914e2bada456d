"""Some calls of a program as a program of their own, on the values that they really receive."""

import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.fx import Graph, GraphModule, Node

from opcarve.capture.graph.calls import overwritten_nodes, written_nodes
from opcarve.capture.graph.recording import Recording
from opcarve.capture.graph.signature import user_inputs
from opcarve.common.torch_private.symbolic_sizes import depends_on_data, size_limits


def live_nodes(graph: Graph) -> set[Node]:
    """The nodes that the result depends on. Every tool drops the others."""
    live: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "output" or written_nodes(node) or not live.isdisjoint(node.users):
            live.add(node)
    return live


def with_results(nodes: Iterable[Node]) -> set[Node]:
    """The nodes, and those that pick one of their several results."""
    return {each for node in nodes for each in (node, *(u for u in node.users if u.target is operator.getitem))}


def with_sizes(nodes: Iterable[Node]) -> set[Node]:
    """The nodes, and the arithmetic on dynamic sizes that their arguments come from."""
    found, pending = set(), list(nodes)
    while pending:
        found.add(node := pending.pop())
        for source in node.all_input_nodes:
            value = source.meta.get("val")
            symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) and not depends_on_data(value)
            if symbolic and source.op == "call_function" and source not in found:
                pending.append(source)
    return found


def _dynamic_axes(node: Node) -> dict[int, Any]:
    return {
        axis: Dim.AUTO(**size_limits(size))
        for axis, size in enumerate(node.meta["val"].shape)
        if isinstance(size, torch.SymInt) and not depends_on_data(size)
    }


def _add_input(graph: Graph, name: str) -> Node:
    placeholders = graph.find_nodes(op="placeholder")
    with graph.inserting_after(placeholders[-1]) if placeholders else graph.inserting_before(None):
        return graph.placeholder(name)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format)


def excerpt(
    chosen: Collection[Node], recordings: Sequence[Recording], constants: Collection[Node]
) -> tuple[ExportedProgram, list[list[Any]]]:
    """The chosen calls of one graph, with the inputs to run them on: one list for each recording.

    What they take from outside becomes an input, or a weight if it is among `constants`. What the rest of the
    model takes from them becomes an output.
    """
    original = next(iter(chosen)).graph
    kept = with_results(chosen)
    inside = with_sizes(kept)
    nodes = [node for node in original.nodes if node in inside]
    live, overwritten = live_nodes(original), overwritten_nodes(original.owning_module)  # type: ignore[arg-type]
    graph, root = Graph(), torch.nn.Module()
    copies: dict[Node, Any] = {}
    inputs: dict[Node, Node] = {}  # Each, with the first call that reads it.

    def bring_in(source: Node, reader: Node) -> Any:
        value = recordings[0][reader][source]
        if isinstance(value, torch.Tensor) and source not in constants:
            inputs[source] = reader
            given = _add_input(graph, f"input_{len(inputs)}")
            # In the model this is a write to a temporary, which asks less of a tool than a write to an input.
            return graph.call_function(torch.ops.aten.clone.default, (given,)) if source in overwritten else given
        name = f"held_{source.name}"
        if isinstance(value, torch.nn.Parameter):  # Whether it requires a gradient changes some decompositions.
            root.register_parameter(name, value)
        elif isinstance(value, torch.Tensor):
            # A tool that copies views never meets the strides of a transposed weight, so a computed one is dense.
            root.register_buffer(name, value.detach() if source.op == "placeholder" else _dense(value))
        elif isinstance(value, torch.nn.Module | torch.ScriptObject):
            setattr(root, name, value)
        else:
            return value
        return graph.create_node("get_attr", name)

    for node in nodes:
        for source in node.all_input_nodes:
            if source not in copies:
                copies[source] = bring_in(source, node)
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta = {}

    def is_output(node: Node) -> bool:
        if node not in kept or node not in live or isinstance(node.meta.get("val"), tuple | list | None):
            return False
        return not node.users or any(user in live and user not in kept for user in node.users)

    outputs = [copies[node] for node in nodes if is_output(node)]
    samples = [
        [_dense(recording[reader][source]) for source, reader in inputs.items()]
        for recording in recordings
        if all(reader in recording for reader in inputs.values())
    ]
    dynamic = [_dynamic_axes(source) for source in inputs]
    if not inputs or not outputs:  # Some tools refuse a model without either, which the user's model has.
        outputs.append(graph.call_function(torch.ops.aten.relu.default, (_add_input(graph, "spare"),)))
        samples, dynamic = [[*sample, torch.ones(2)] for sample in samples], [*dynamic, {}]
    graph.output(tuple(outputs))
    with torch.no_grad():
        module = GraphModule(root, graph)
        program = torch.export.export(module, tuple(samples[0]), dynamic_shapes=tuple(dynamic), strict=False)
    return program, [sample for sample in samples if _fits(program, sample)]


def _fits(program: ExportedProgram, sample: list[torch.Tensor]) -> bool:
    """A size that depends on data is fixed in an excerpt, so another recording's values may not fit it."""
    return all(
        isinstance(size, torch.SymInt) or size == given
        for node, leaf in zip(user_inputs(program), sample, strict=True)
        for size, given in zip(node.meta["val"].shape, leaf.shape, strict=True)
    )
