"""Find the blocks of an exported graph that repeat, such as a transformer's layers.

A block is the nodes of one call of a submodule. That only proposes where to cut: two blocks are repeats if their
operators, arguments and traced values agree, whatever their modules are.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

from torch.export import ExportedProgram
from torch.fx import Node, map_arg

from opcarve.capture.eager.layouts import is_strided
from opcarve.capture.graph.calls import is_random, viewed_nodes, written_nodes
from opcarve.capture.graph.signature import weights
from opcarve.common.torch_private.graphs import OpOverload
from opcarve.common.torch_private.symbolic_sizes import has_data_sizes
from opcarve.native.frontend.axes import expression_of
from opcarve.native.frontend.operands import SYMBOLIC_TYPES

MIN_BLOCK_NODES = 6
"""A stub costs about as much to trace as a block that is smaller than this."""
MIN_SAVED_NODES = 40
"""If the repeats have fewer nodes in all, the graph is as quickly decomposed whole."""

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False, kw_only=True)
class Block:
    """A block is a run of nodes, less the arithmetic on sizes among them, which the whole graph shares."""

    nodes: list[Node]
    inputs: list[Node]
    """The tensors that it reads from outside, weights included, in the order of their first use."""
    outputs: list[Node]
    """Those of its nodes that are read outside."""


def is_size(node: Node) -> bool:
    """Return whether a node is a symbolic size, or an assertion about some."""
    value = node.meta.get("val")
    if value is None and node.op == "call_function":
        return bool(node.all_input_nodes) and all(map(is_size, node.all_input_nodes))
    return isinstance(value, SYMBOLIC_TYPES)


def _is_plain_tensor(value: Any) -> bool:
    return is_strided(value) and not hasattr(value, "__tensor_flatten__")


def layout_of(value: Any) -> Hashable:
    """Return all that a decomposition can tell of a traced value. One that is not understood equals no other."""
    if isinstance(value, list | tuple):
        return tuple(map(layout_of, value))
    if not _is_plain_tensor(value):
        return None if value is None else object()
    numbers = *value.shape, *value.stride(), value.storage_offset()
    geometry = tuple(number if isinstance(number, int) else expression_of(number) for number in numbers)
    return geometry, value.dtype, value.device, value.is_conj(), value.is_neg()


def free_positions(node: Node) -> list[int]:
    """Return the positions of the arguments in which repeats may differ, such as a layer's offset in the KV cache.

    They are the integers of opcarve's own operators, which decomposition passes through without reading.
    """
    if getattr(node.target, "namespace", None) != "opcarve":
        return []
    return [position for position, argument in enumerate(node.args) if type(argument) is int]


def _is_repeatable(node: Node) -> bool:
    return node.target is operator.getitem or (isinstance(node.target, OpOverload) and not is_random(node))


class _Finder:
    """A finder knows the order of one graph's nodes, and which of them write to which memory."""

    def __init__(self, program: ExportedProgram) -> None:
        self._stored = weights(program)
        self._positions = {node: position for position, node in enumerate(program.graph.nodes)}
        self._bases: dict[Node, Node] = {}
        """For each node, the one that made the memory which it may be a view of."""
        self._writes: dict[Node, list[Node]] = defaultdict(list)
        for node in program.graph.nodes:
            viewed = viewed_nodes(node)
            self._bases[node] = self._bases[viewed[0]] if viewed else node
            for written in written_nodes(node):
                self._writes[self._bases[written]].append(node)

    def block(self, nodes: list[Node]) -> Block | None:
        """Return a run of nodes as a block, unless something other than values passes over its borders."""
        if not all(map(_is_repeatable, nodes)):
            return None
        inside, end = set(nodes), self._positions[nodes[-1]]
        operands = dict.fromkeys(operand for node in nodes for operand in node.all_input_nodes)
        inputs = [operand for operand in operands if operand not in inside and not is_size(operand)]
        outputs = [node for node in nodes if not inside.issuperset(node.users)]
        if not inputs or not outputs or not all(_is_plain_tensor(node.meta.get("val")) for node in inputs + outputs):
            return None
        if not all(self._is_final(node, until=end) for node in inputs):
            return None
        for output in outputs:
            is_read_early = any(self._positions[user] < end for user in output.users if user not in inside)
            if is_read_early or self._bases[output] not in inside or not self._is_final(output, len(self._positions)):
                return None
        return Block(nodes=nodes, inputs=inputs, outputs=outputs)

    def _is_final(self, node: Node, until: int) -> bool:
        """Return whether a node's memory is never written up to a position, or else last written by the node itself."""
        writes = [write for write in self._writes[self._bases[node]] if self._positions[write] <= until]
        return not writes or writes[-1] is node

    def _requires_grad(self, node: Node) -> bool:
        """Return whether a tensor is a view of one that requires a gradient, which changes how `matmul` decomposes."""
        base = self._bases[node]
        return bool(getattr(self._stored.get(base, base.meta.get("val")), "requires_grad", False))

    def key(self, block: Block) -> Hashable:
        """Return a value that is equal for blocks which are repeats of one another."""
        numbers = {node: number for number, node in enumerate(block.inputs + block.nodes)}

        def describe(node: Node) -> Hashable:
            free = free_positions(node)
            args = tuple("free" if position in free else argument for position, argument in enumerate(node.args))
            # Their text tells 1 from 1.0 and 0.0 from -0.0, as equality does not.
            arguments = repr(map_arg((args, node.kwargs), lambda operand: ("node", numbers.get(operand, operand.name))))
            return node.target, arguments, layout_of(node.meta.get("val"))

        inputs = tuple((layout_of(node.meta["val"]), self._requires_grad(node)) for node in block.inputs)
        return inputs, tuple(map(describe, block.nodes)), tuple(numbers[node] for node in block.outputs)


def _equal_groups(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Return the groups of two or more items that have one key."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return [group for group in groups.values() if len(group) > 1]


def _module_call(depth: int, node: Node) -> str | None:
    stack = list(node.meta.get("nn_module_stack") or ())
    return stack[depth] if depth < len(stack) else None


def _submodule_runs(nodes: list[Node], depth: int) -> list[list[Node]]:
    runs = (list(run) for call, run in groupby(nodes, partial(_module_call, depth)) if call is not None)
    return [run for run in runs if len(run) >= MIN_BLOCK_NODES]


def find_repeats(program: ExportedProgram) -> list[list[Block]]:
    """Return the groups of blocks that repeat, each in the graph's order. Outer blocks prevail, and none overlap."""
    if program.graph_signature.input_tokens or has_data_sizes(program):
        return []  # Every call has a token or a size of its own, which a copy would not get.
    finder = _Finder(program)
    runs = [[node for node in program.graph.nodes if node.op == "call_function" and not is_size(node)]]
    groups: list[list[Block]] = []
    depth = 0
    while runs := [run for parent in runs for run in _submodule_runs(parent, depth)]:
        for candidates in _equal_groups(runs, len):
            groups += _equal_groups(filter(None, map(finder.block, candidates)), finder.key)
        starts = {block.nodes[0] for group in groups for block in group}
        runs = [run for run in runs if run[0] not in starts]
        depth += 1
    saved = sum(len(block.nodes) for group in groups for block in group[1:])
    return groups if saved >= MIN_SAVED_NODES else []
