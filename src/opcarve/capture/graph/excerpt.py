"""This module exports some calls of a program as a program of their own, on the values that they really receive."""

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
    """Return the nodes that the result depends on, and those that write in place. Every tool drops the others."""
    live: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "output" or written_nodes(node) or not live.isdisjoint(node.users):
            live.add(node)
    return live


def with_results(nodes: Iterable[Node]) -> set[Node]:
    """Return the nodes, and the `getitem` nodes that pick one of their several results."""
    chosen = set(nodes)
    return chosen | {user for node in chosen for user in node.users if user.target is operator.getitem}


def with_sizes(nodes: Iterable[Node]) -> set[Node]:
    """Return the nodes, and the arithmetic on dynamic sizes that their arguments come from."""
    reached = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        reached.add(node)
        pending += [operand for operand in node.all_input_nodes if _computes_size(operand) and operand not in reached]
    return reached


def _computes_size(node: Node) -> bool:
    value = node.meta.get("val")
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return node.op == "call_function" and is_symbolic and not depends_on_data(value)


def _dynamic_axes(node: Node) -> dict[int, Any]:
    return {
        axis: Dim.AUTO(**size_limits(size))
        for axis, size in enumerate(node.meta["val"].shape)
        if isinstance(size, torch.SymInt) and not depends_on_data(size)
    }


def _dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format)


class _ExcerptGraph:
    """This class copies nodes into a new graph, and turns what they take from outside into inputs and weights."""

    def __init__(self, original: Graph, recording: Recording, constants: Collection[Node]) -> None:
        self.graph = Graph()
        self.root = torch.nn.Module()
        self.copies: dict[Node, Any] = {}
        self.inputs: dict[Node, Node] = {}
        """The original nodes that became inputs, each with the first call that reads it."""
        self._recording = recording
        self._constants = constants
        self._overwritten = overwritten_nodes(original.owning_module)  # type: ignore[arg-type]

    def copy(self, node: Node) -> None:
        for operand in node.all_input_nodes:
            if operand not in self.copies:
                self.copies[operand] = self._from_outside(operand, reader=node)
        self.copies[node] = self.graph.node_copy(node, self.copies.__getitem__)
        self.copies[node].meta = {}

    def add_placeholder(self, name: str) -> Node:
        graph = self.graph
        placeholders = graph.find_nodes(op="placeholder")
        with graph.inserting_after(placeholders[-1]) if placeholders else graph.inserting_before(None):
            return graph.placeholder(name)

    def _from_outside(self, operand: Node, reader: Node) -> Any:
        value = self._recording[reader][operand]
        if isinstance(value, torch.Tensor) and operand not in self._constants:
            return self._as_input(operand, reader)
        name = f"held_{operand.name}"
        if isinstance(value, torch.nn.Parameter):  # Whether it requires a gradient changes some decompositions.
            self.root.register_parameter(name, value)
        elif isinstance(value, torch.Tensor):
            # A tool that copies views never meets the strides of a transposed weight, so a computed one is dense.
            self.root.register_buffer(name, value.detach() if operand.op == "placeholder" else _dense_copy(value))
        elif isinstance(value, torch.nn.Module | torch.ScriptObject):
            setattr(self.root, name, value)
        else:
            return value
        return self.graph.create_node("get_attr", name)

    def _as_input(self, operand: Node, reader: Node) -> Node:
        self.inputs[operand] = reader
        placeholder = self.add_placeholder(f"input_{len(self.inputs)}")
        if operand not in self._overwritten:
            return placeholder
        # In the model this is a write to a temporary, which asks less of a tool than a write to an input.
        return self.graph.call_function(torch.ops.aten.clone.default, (placeholder,))


def _is_output(node: Node, kept: set[Node], live: set[Node]) -> bool:
    """Return whether a node's value leaves the excerpt, or is a write whose result nothing reads."""
    if node not in kept or node not in live or isinstance(node.meta.get("val"), tuple | list | None):
        return False
    return not node.users or any(user in live and user not in kept for user in node.users)


def excerpt(
    chosen: Collection[Node], recordings: Sequence[Recording], constants: Collection[Node]
) -> tuple[ExportedProgram, list[list[Any]]]:
    """Export the chosen calls of one graph. Return the program, and its inputs from every recording that fits it.

    What the calls take from outside becomes an input, or a weight if it is among `constants`. What the rest of the
    model takes from them becomes an output.
    """
    original = next(iter(chosen)).graph
    kept = with_results(chosen)
    needed = with_sizes(kept)
    nodes = [node for node in original.nodes if node in needed]
    builder = _ExcerptGraph(original, recordings[0], constants)
    for node in nodes:
        builder.copy(node)

    live = live_nodes(original)
    outputs = [builder.copies[node] for node in nodes if _is_output(node, kept, live)]
    samples = [
        [_dense_copy(recording[reader][operand]) for operand, reader in builder.inputs.items()]
        for recording in recordings
        if all(reader in recording for reader in builder.inputs.values())
    ]
    dynamic_shapes = [_dynamic_axes(operand) for operand in builder.inputs]
    if not builder.inputs or not outputs:  # Some tools refuse a model without either, which the user's model has.
        outputs.append(builder.graph.call_function(torch.ops.aten.relu.default, (builder.add_placeholder("spare"),)))
        samples = [[*sample, torch.ones(2)] for sample in samples]
        dynamic_shapes.append({})
    builder.graph.output(tuple(outputs))

    with torch.no_grad():
        module = GraphModule(builder.root, builder.graph)
        program = torch.export.export(module, tuple(samples[0]), dynamic_shapes=tuple(dynamic_shapes), strict=False)
    return program, [sample for sample in samples if _fits(program, sample)]


def _fits(program: ExportedProgram, sample: list[torch.Tensor]) -> bool:
    """Return whether a sample has the program's sizes. It may not, since an excerpt fixes data-dependent ones."""
    return all(
        isinstance(traced_size, torch.SymInt) or traced_size == size
        for node, tensor in zip(user_inputs(program), sample, strict=True)
        for traced_size, size in zip(node.meta["val"].shape, tensor.shape, strict=True)
    )
