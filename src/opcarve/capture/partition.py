"""Neighbouring calls that one handler runs together."""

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

_ARGUMENTS: dict[Any, Any] = {
    torch.Tensor: specs.TensorArgument,
    torch.SymInt | int: specs.SymIntArgument,
    torch.SymFloat | float: specs.SymFloatArgument,
    torch.SymBool: specs.SymBoolArgument,
}


def _argument(node: Node) -> Any:
    for kind, argument in _ARGUMENTS.items():
        if isinstance(node.meta.get("val"), kind):
            return argument(node.name)
    raise TypeError(f"{node.name} is neither a tensor nor a number")


def example_value(traced: Any) -> Any:
    """A real value of a traced one's type and example size."""
    if not isinstance(traced, torch.Tensor):
        return example_size(traced) if isinstance(traced, torch.SymInt) else traced
    shape = [example_size(size) for size in traced.shape]
    if not is_strided(traced):
        return torch.zeros(shape, dtype=traced.dtype, device=traced.device)
    order = axis_order(traced)
    return torch.zeros([shape[axis] for axis in order], dtype=traced.dtype, device=traced.device).permute(
        inverse_permutation(order)
    )


def _dense(traced: Any) -> Any:
    if not is_strided(traced):
        return traced
    order = axis_order(traced)
    with torch.no_grad():
        return traced.new_empty([traced.shape[axis] for axis in order]).permute(inverse_permutation(order))


@dataclass(frozen=True, eq=False)
class Partition:
    calls: tuple[Call, ...]
    nodes: tuple[Node, ...]
    """The calls' nodes in order, with those that pick a result or work out a size."""
    inputs: tuple[Node, ...]
    """What a runner takes. Each node's `meta["val"]` has the type and the sizes."""
    outputs: tuple[Node, ...]
    """What a runner returns."""
    weights: dict[Node, Any]
    """The values that never change."""
    source: ExportedProgram
    shielded: frozenset[Node] = frozenset()
    """Inputs that the calls write to. The piece works on a copy, which it returns where anything else needs it."""
    whole: bool = False
    """The piece is the model, with the model's own inputs, outputs and state."""

    @cached_property
    def graph_module(self) -> GraphModule:
        """The calls as a function of the weights and then the inputs."""
        graph, attributes = Graph(), {}
        copies: dict[Node, Node] = {}
        for node in (*self.weights, *self.inputs):
            copies[node] = graph.placeholder(f"{'weight' if node in self.weights else 'input'}_{len(copies)}")
            traced = node.meta.get("val")
            copies[node].meta["val"] = traced if node in self.weights else _dense(traced)
        for node in (each for each in self.inputs if each in self.shielded):
            given, copies[node] = copies[node], graph.call_function(torch.ops.aten.clone.default, (copies[node],))
            copies[node].meta["val"] = _dense(given.meta["val"])
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if node.op == "get_attr":
                attributes[str(node.target)] = operator.attrgetter(str(node.target))(self.source.graph_module)
        graph.output(tuple(copies[node] for node in self.outputs))
        return GraphModule(attributes, graph)

    @cached_property
    def program(self) -> ExportedProgram:
        """The calls and their weights as a program, whose examples are zeros. It writes to none of its inputs."""
        if self.whole:
            return self.source
        graph = self.graph_module.graph
        placeholders = graph.find_nodes(op="placeholder")
        held, given = placeholders[: len(self.weights)], placeholders[len(self.weights) :]
        results: Any = graph.output_node().args[0]
        signature = specs.ExportGraphSignature(
            [specs.InputSpec(specs.InputKind.BUFFER, _argument(node), node.name, True) for node in held]
            + [specs.InputSpec(specs.InputKind.USER_INPUT, _argument(node), None) for node in given],
            [specs.OutputSpec(specs.OutputKind.USER_OUTPUT, _argument(node), None) for node in results],
        )
        examples = tuple(example_value(node.meta["val"]) for node in given), dict[str, Any]()
        trees = pytree.tree_structure(examples), pytree.tree_structure((0,) * len(results))
        symbols = set().union(*(symbols_of(node.meta.get("val")) for node in graph.nodes))
        program = ExportedProgram(
            self.graph_module,
            graph,
            signature,
            {node.name: value for node, value in zip(held, self.weights.values(), strict=True)},
            {size: limits for size, limits in self.source.range_constraints.items() if size in symbols},
            [ModuleCallEntry("", ModuleCallSignature([], [], *trees, [node.name for node in given]))],
            examples,
            verifiers=self.source.verifiers,
        )
        set_size_guards(program, [])
        return program

    @cached_property
    def captured(self) -> Captured:
        return capture(self.program)

    def key(self, *compiler: str | Sequence[Any]) -> str | None:
        """A key for the cache. There is none with a custom operator, whose definition the graph does not hold."""
        if any(not call.op.startswith(("aten::", "prims::", "python::", "higher_order::")) for call in self.calls):
            return None
        return digest(model_key(self.captured), source_digest(), versions("torch"), compiler)
