"""Decompose each group of repeated blocks once.

In a reduced program the first block of a group, its *exemplar*, stands between two markers, and each of the others is
one call of a stub. Once that program is decomposed, every stub is replaced by a copy of what the exemplar became.

The markers' and the stubs' arguments show what the exported graph could not: the strides that torch now gives the
tensors, and whether one was written to or is a view of another. If that is not as expected, nothing is copied.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Graph, Node, map_arg
from torch.fx.node import has_side_effect

from opcarve.common.torch_private.programs import storage_of, with_graph
from opcarve.native.frontend.repeats import Block, free_positions, is_size, layout_of
from opcarve.native.lowering.registry import own_operator

_SOURCE_METADATA = ("stack_trace", "nn_module_stack", "torch_fn", "custom")
"""What a decomposed node inherits from its call."""

CallBehind = Callable[[Node], Node | None]
"""Returns the exported node that a decomposed one was derived from."""


class NotRepeatedError(Exception):
    """Decomposition has shown that blocks which seemed to be repeats may not be. The text says how."""


def _like_stub(tensors: list[Tensor], like: list[Tensor]) -> list[Tensor]:
    """Return tensors with the layouts of those in `like`. The operator only keeps `tensors` in the graph."""
    return [tensor.new_empty_strided(tensor.shape, tensor.stride()) for tensor in like]


own_operator("stub", like=_like_stub)(_like_stub)
_STUB = has_side_effect(torch.ops.opcarve.stub.default)


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise NotRepeatedError(otherwise)


def _source_metadata(node: Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in _SOURCE_METADATA if key in node.meta}


def _layouts(nodes: Sequence[Node]) -> Any:
    return layout_of([node.meta["val"] for node in nodes])


def _tensors_of(stub: Node) -> list[Node]:
    tensors: Any = stub.args[0]
    return list(tensors)


@dataclass(frozen=True, kw_only=True)
class _Template:
    """A template is what an exemplar was decomposed to."""

    inputs: list[Node]
    outputs: list[Node]
    calls: dict[Node, int]
    """Its nodes in order, each with the position in the exemplar of the call that it was derived from."""


def _template(exemplar: Block, start: Node, end: Node, call_behind: CallBehind) -> _Template:
    """Return what lies between an exemplar's markers, having checked that it is a function of its inputs alone."""
    inputs, at_end = _tensors_of(start), _tensors_of(end)
    outputs = at_end[len(inputs) :]
    _require(at_end[: len(inputs)] == inputs, "a block writes to an input")

    between = [start.next]
    while between[-1] is not end:
        between.append(between[-1].next)
    nodes = [node for node in between[:-1] if not is_size(node)]
    known = {*inputs, *nodes}
    operands = (operand for node in nodes for operand in node.all_input_nodes)
    _require(all(operand in known or is_size(operand) for operand in operands), "a block reads more than its inputs")

    storages = {storage_of(node.meta["val"]) for node in outputs} - {storage_of(node.meta["val"]) for node in inputs}
    _require(len(storages) == len(outputs) and known.issuperset(outputs), "an output is a view of another tensor")

    positions: dict[Node | None, int] = {node: position for position, node in enumerate(exemplar.nodes)}
    _require(all(call_behind(node) in positions for node in nodes), "a node is derived from no call of its block")
    return _Template(inputs=inputs, outputs=outputs, calls={node: positions[call_behind(node)] for node in nodes})


def _with_own_integers(args: tuple[Any, ...], node: Node, call: Node) -> tuple[Any, ...]:
    """Return a copied node's arguments with those integers of its call in which repeats may differ."""
    free = free_positions(call)
    if not free or node.target is operator.getitem:
        return args
    _require(node.target is call.target and len(args) == len(call.args), "one of opcarve's operators was decomposed")
    return tuple(call.args[position] if position in free else argument for position, argument in enumerate(args))


def _expand(stub: Node, template: _Template, block: Block) -> None:
    """Put a copy of a template before a stub, and move the stub's readers to it.

    A copy shares its traced value with the original. Its layout is right, and nothing asks whose memory it is.
    """
    graph, inputs = stub.graph, _tensors_of(stub)
    copies = dict(zip(template.inputs, inputs, strict=True))
    _require(_layouts(inputs) == _layouts(template.inputs), "the blocks' inputs have different layouts")
    _require(layout_of(stub.meta["val"]) == _layouts(template.outputs), "a stub has not its block's layout")
    is_one_to_one = [copies[node] for node in template.inputs] == inputs and len(set(inputs)) == len(copies)
    _require(is_one_to_one, "two inputs are one tensor in only some of the blocks")

    with graph.inserting_before(stub):
        for node, position in template.calls.items():
            call = block.nodes[position]
            args, kwargs = map_arg((node.args, node.kwargs), lambda operand: copies.get(operand, operand))
            name = f"{node.name}_for_{stub.name}"
            copy = graph.create_node(node.op, node.target, _with_own_integers(args, node, call), kwargs, name)
            copy.meta = node.meta | _source_metadata(call)
            copies[node] = copy
    for result in list(stub.users):
        number: Any = result.args[1]
        result.replace_all_uses_with(copies[template.outputs[number]])
        graph.erase_node(result)


class Reduction:
    """A reduction is a program with stubs for its repeats, and the way back."""

    def __init__(self, program: ExportedProgram, groups: Sequence[Sequence[Block]]) -> None:
        self._exemplars = {block: group[0] for group in groups for block in group}
        self._blocks: list[Block] = []
        """The blocks of all the groups, in the graph's order."""
        self._graph = Graph()
        self._copies: dict[Node, Node] = {}
        block_of = {node: block for block in self._exemplars for node in block.nodes}
        for node in program.graph.nodes:
            block = block_of.get(node)
            if block is None:
                self._copy(node)
            elif block is self._exemplars[block]:
                self._copy_between_markers(node, block)
            elif node is block.nodes[-1]:
                self._add_repeat(block)
        self.program = with_graph(program, self._graph)

    def _copy(self, node: Node) -> None:
        self._copies[node] = self._graph.node_copy(node, self._copies.__getitem__)
        self._copies[node].name = node.name  # The signature has the names, and a copy may not take one like `input`.

    def _add_stub(self, block: Block, tensors: Sequence[Node], like: Sequence[Node] = ()) -> Node:
        args = [self._copies[node] for node in tensors], [self._copies[node] for node in like]
        stub = self._graph.create_node("call_function", _STUB, args, name="opcarve_stub")
        stub.meta = _source_metadata(block.nodes[0]) | {"val": [node.meta["val"] for node in like]}
        return stub

    def _copy_between_markers(self, node: Node, exemplar: Block) -> None:
        if node is exemplar.nodes[0]:
            self._blocks.append(exemplar)
            self._add_stub(exemplar, exemplar.inputs)
        self._copy(node)
        if node is exemplar.nodes[-1]:
            self._add_stub(exemplar, exemplar.inputs + exemplar.outputs)

    def _add_repeat(self, block: Block) -> None:
        self._blocks.append(block)
        stub = self._add_stub(block, block.inputs, like=self._exemplars[block].outputs)
        for number, output in enumerate(block.outputs):
            result = self._graph.create_node("call_function", operator.getitem, (stub, number), name=output.name)
            result.meta = dict(output.meta)
            self._copies[output] = result

    def expand(self, decomposed: ExportedProgram, call_behind: CallBehind) -> None:
        """Turn the decomposition of `self.program` into that of the whole, or spoil it and raise NotRepeatedError."""
        graph = decomposed.graph
        stubs = graph.find_nodes(op="call_function", target=_STUB)
        _require(len(stubs) == len(self._blocks) + len(set(self._exemplars.values())), "a stub was not traced once")
        remaining = iter(stubs)
        templates = {}
        for block in self._blocks:
            if block is self._exemplars[block]:
                templates[block] = _template(block, next(remaining), next(remaining), call_behind)
            else:
                _expand(next(remaining), templates[self._exemplars[block]], block)
        for stub in stubs:
            graph.erase_node(stub)
        graph.eliminate_dead_code()  # The stubs kept alive all that they were given.
        results: Any = graph.output_node().args[0]
        for spec, result in zip(decomposed.graph_signature.output_specs, results, strict=True):
            if isinstance(result, Node):
                spec.arg.name = result.name
        decomposed.graph_module.recompile()
