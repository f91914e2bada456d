"""A partition is a run of neighbouring calls that one handler executes together."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as specs
from torch.fx import Graph, GraphModule, Node

from opcarve.capture.eager.layouts import axis_order, inverse_permutation, is_strided
from opcarve.capture.fingerprint import model_key
from opcarve.capture.graph.calls import Call
from opcarve.capture.model import Captured
from opcarve.capture.pipeline import capture
from opcarve.common.cache import digest, source_digest, versions
from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.programs import set_size_guards, symbols_of
from opcarve.common.torch_private.symbolic_sizes import example_size

_ARGUMENT_SPECS: dict[Any, Any] = {
    torch.Tensor: specs.TensorArgument,
    torch.SymInt | int: specs.SymIntArgument,
    torch.SymFloat | float: specs.SymFloatArgument,
    torch.SymBool: specs.SymBoolArgument,
}
_BUILT_IN_NAMESPACES = ("aten::", "prims::", "python::", "higher_order::")


def _argument_spec(node: Node) -> Any:
    for value_type, spec_type in _ARGUMENT_SPECS.items():
        if isinstance(node.meta.get("val"), value_type):
            return spec_type(node.name)
    raise TypeError(f"{node.name} is neither a tensor nor a number")


def _graph_signature(buffers: list[Node], inputs: list[Node], outputs: list[Node]) -> specs.ExportGraphSignature:
    buffer_specs = [
        specs.InputSpec(specs.InputKind.BUFFER, _argument_spec(node), node.name, persistent=True) for node in buffers
    ]
    input_specs = [specs.InputSpec(specs.InputKind.USER_INPUT, _argument_spec(node), None) for node in inputs]
    output_specs = [specs.OutputSpec(specs.OutputKind.USER_OUTPUT, _argument_spec(node), None) for node in outputs]
    return specs.ExportGraphSignature(buffer_specs + input_specs, output_specs)


def example_value(traced: Any) -> Any:
    """Return a real value with a traced one's type, example sizes and order of axes. A tensor holds zeros."""
    if not isinstance(traced, torch.Tensor):
        return example_size(traced) if isinstance(traced, torch.SymInt) else traced
    shape = [example_size(size) for size in traced.shape]
    if not is_strided(traced):
        return torch.zeros(shape, dtype=traced.dtype, device=traced.device)
    order = axis_order(traced)
    zeros = torch.zeros([shape[axis] for axis in order], dtype=traced.dtype, device=traced.device)
    return zeros.permute(inverse_permutation(order))


def _dense_like(traced: Any) -> Any:
    """Return a traced tensor with the same sizes and order of axes, and no gaps between its elements."""
    if not is_strided(traced):
        return traced
    order = axis_order(traced)
    with torch.no_grad():
        return traced.new_empty([traced.shape[axis] for axis in order]).permute(inverse_permutation(order))


@dataclass(frozen=True, eq=False)
class Partition:
    """A partition holds some calls of a program, with the values that cross its boundary."""

    calls: tuple[Call, ...]
    nodes: tuple[Node, ...]
    """The calls' nodes in order, with those that pick a result or compute a size."""
    inputs: tuple[Node, ...]
    """The nodes whose values a runner takes. A node's `meta["val"]` has the type and the sizes."""
    outputs: tuple[Node, ...]
    """The nodes whose values a runner returns."""
    weights: dict[Node, Any]
    """The values that never change."""
    source: ExportedProgram
    """The program that it is a part of."""
    shielded: frozenset[Node] = frozenset()
    """The inputs that the calls write to. The partition works on a copy, and returns that if anything else needs it."""
    whole: bool = False
    """Whether the partition is the whole model, with the model's own inputs, outputs and state."""

    @cached_property
    def graph_module(self) -> GraphModule:
        """Return the calls as a function of the weights and then the inputs."""
        graph = Graph()
        copies: dict[Node, Node] = {}
        for node in (*self.weights, *self.inputs):
            is_weight = node in self.weights
            copies[node] = graph.placeholder(f"{'weight' if is_weight else 'input'}_{len(copies)}")
            traced = node.meta.get("val")
            copies[node].meta["val"] = traced if is_weight else _dense_like(traced)
        for node in self.inputs:
            if node in self.shielded:
                placeholder = copies[node]
                copies[node] = graph.call_function(torch.ops.aten.clone.default, (placeholder,))
                copies[node].meta["val"] = _dense_like(placeholder.meta["val"])
        attributes = {}
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if node.op == "get_attr":
                attributes[str(node.target)] = operator.attrgetter(str(node.target))(self.source.graph_module)
        graph.output(tuple(copies[node] for node in self.outputs))
        return GraphModule(attributes, graph)

    @cached_property
    def program(self) -> ExportedProgram:
        """Return the calls and their weights as a program, whose examples are zeros. It writes to no input."""
        if self.whole:
            return self.source
        graph = self.graph_module.graph
        placeholders = graph.find_nodes(op="placeholder")
        buffers, inputs = placeholders[: len(self.weights)], placeholders[len(self.weights) :]
        outputs: Any = graph.output_node().args[0]
        examples = tuple(example_value(node.meta["val"]) for node in inputs), dict[str, Any]()
        call_signature = ModuleCallSignature(
            inputs=[],
            outputs=[],
            in_spec=pytree.tree_structure(examples),
            out_spec=pytree.tree_structure((0,) * len(outputs)),
            forward_arg_names=[node.name for node in inputs],
        )
        symbols = set().union(*(symbols_of(node.meta.get("val")) for node in graph.nodes))
        program = ExportedProgram(
            root=self.graph_module,
            graph=graph,
            graph_signature=_graph_signature(buffers, inputs, outputs),
            state_dict={node.name: value for node, value in zip(buffers, self.weights.values(), strict=True)},
            range_constraints={
                size: limits for size, limits in self.source.range_constraints.items() if size in symbols
            },
            module_call_graph=[ModuleCallEntry("", call_signature)],
            example_inputs=examples,
            verifiers=self.source.verifiers,
        )
        set_size_guards(program, [])
        return program

    @cached_property
    def captured(self) -> Captured:
        return capture(self.program)

    def key(self, *compiler: str | Sequence[Any]) -> str | None:
        """Return the cache key of what `compiler`, a name with its settings, makes of this partition.

        There is none with a custom operator, whose definition the graph does not hold.
        """
        if not all(call.op.startswith(_BUILT_IN_NAMESPACES) for call in self.calls):
            return None
        return digest(model_key(self.captured), source_digest(), versions("torch"), compiler)
