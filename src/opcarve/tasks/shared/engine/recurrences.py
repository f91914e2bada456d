"""Finds the recurrences in the graph of a batched step, and makes each a loop over the rows.

In the graph that comes in, every row has a state of its own. What lies between a state's read and its write must go
row by row if rows are to share a slot. Whatever makes or reduces a value as large as the state joins it, so that such
values exist for one row only. All the rest, and so every product with a weight, still sees all rows at once.
"""

import copy
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from opcarve.capture.graph.calls import is_random, op_name
from opcarve.common.torch_private.graphs import OpOverload, named_arguments, pytree
from opcarve.native.frontend.row_scan import Recurrence, register_recurrence

aten = torch.ops.aten

_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "mv", "einsum", "embedding")
_SLICES = aten.slice.Tensor, aten.select.int
_VIEWS = aten.view.default, aten._unsafe_view.default
_COPIES = aten.clone.default, aten.copy.default, aten._to_copy.default, aten.alias.default


class NotScannable(Exception):
    """A model's recurrence cannot take several rows of one sequence in a step. The text says why."""


def _tensors_of(node: Node) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(node.meta.get("val")) if isinstance(leaf, Tensor)]


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt)


def _is_fixed(tensor: Tensor) -> bool:
    return all(isinstance(size, int) for size in tensor.shape)


def _for_one_row(size: int | torch.SymInt) -> int:
    """Evaluate a size where the number of rows, which is the graph's only symbol, is 1."""
    if isinstance(size, int):
        return size
    formula = size.node.expr
    return int(formula.subs(dict.fromkeys(formula.free_symbols, 1)))


def _elements_per_row(node: Node) -> int:
    return max((math.prod(map(_for_one_row, tensor.shape)) for tensor in _tensors_of(node)), default=0)


def _like_one_row(node: Node) -> Tensor:
    traced = node.meta["val"]
    return torch.empty([_for_one_row(size) for size in traced.shape], dtype=traced.dtype, device="meta")


def _reachable(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """Return the nodes that values flow to or from. A tensor's size says nothing of its values, so sizes stop it."""
    found, pending = set(), list(starts)
    while pending:
        if (node := pending.pop()) not in found and not _is_size(node):
            found.add(node)
            pending += neighbours(node)
    return found


def _downstream(nodes: Iterable[Node]) -> set[Node]:
    return _reachable(nodes, lambda node: node.users)


def _upstream(nodes: Iterable[Node]) -> set[Node]:
    return _reachable(nodes, lambda node: node.all_input_nodes)


def _between(sources: Iterable[Node], sinks: Iterable[Node]) -> set[Node]:
    return _downstream(sources) & _upstream(sinks)


def _is_plain_depthwise(node: Node) -> bool:
    if node.target is not aten.conv1d.default:
        return False
    arguments = named_arguments(aten.conv1d.default, node.args, node.kwargs)
    geometry = [list(arguments[name]) for name in ("stride", "padding", "dilation")]
    return geometry == [[1], [0], [1]] and arguments["weight"].meta["val"].shape[:2] == (arguments["groups"], 1)


def _depthwise_as_sum(x: Tensor, filters: Tensor, bias: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    """Compute a plain depthwise convolution tap by tap, which for one row is quicker than any driver."""
    taps = filters.shape[-1]
    length = x.shape[-1] - taps + 1
    total = x[..., :length] * filters[..., 0]
    for tap in range(1, taps):
        total = total + x[..., tap : tap + length] * filters[..., tap]
    return total if bias is None else total + bias[:, None]


class _LoopBody:
    """The nodes that go row by row for one state, which the graph reads at `read` and whose new value is `written`."""

    def __init__(self, read: Node, written: Node, other_reads: Iterable[Node]) -> None:
        """`other_reads` are those of the states that have no loop yet."""
        self._read, self._written, self._other_reads = read, written, set(other_reads)
        self._by_row = _downstream(node for node in read.graph.nodes if not all(map(_is_fixed, _tensors_of(node))))
        self._after_read = _downstream([read])
        self._nodes = {read}
        self._join(_between([read], [written]))
        while joining := {*self._producers(), *self._consumers()} - self._nodes:
            self._join(joining)

    def _join(self, nodes: set[Node]) -> None:
        """Add some nodes, and all that lie between the state and them."""
        nodes = (nodes | _between([self._read], nodes)) - self._nodes
        for node in sorted(nodes):
            if self._stays_batched(node):
                raise NotScannable(f"its recurrence runs through {op_name(node.target)}")
        self._nodes |= nodes

    def _stays_batched(self, node: Node) -> bool:
        """Return whether a node is an input, another state's loop, or a product with a weight."""
        if node.op != "call_function":
            return True
        if not isinstance(node.target, OpOverload):
            return isinstance(node.args[0], Node) and self._stays_batched(node.args[0])  # It picks one of its results.
        namespace, _, name = op_name(node.target).partition(".")[0].partition("::")
        if name.startswith("conv"):
            return not _is_plain_depthwise(node)
        has_weight = any(source not in self._by_row for source in node.all_input_nodes)
        return namespace != "aten" or is_random(node) or (name in _PRODUCTS and has_weight)

    def _has_rows_first(self, node: Node) -> bool:
        """Return whether a value can be cut into rows, or put together from them, along its first axis."""
        traced, rows = node.meta["val"], self._read.meta["val"].shape[0]
        if not isinstance(traced, Tensor) or not traced.dim() or isinstance(traced.shape[0], int):
            return False
        return traced.shape[0].node.expr == rows.node.expr and all(isinstance(size, int) for size in traced.shape[1:])

    def _is_large(self, node: Node) -> bool:
        return _elements_per_row(node) >= _elements_per_row(self._read)

    def _sources(self) -> list[Node]:
        """Return the tensors that the loop reads from outside, in order."""
        sources = [source for node in sorted(self._nodes) for source in node.all_input_nodes] + [self._written]
        return [source for source in dict.fromkeys(sources) if source not in self._nodes and not _is_size(source)]

    def _producers(self) -> Iterable[Node]:
        for source in self._sources():
            is_avoidable = self._is_large(source) and not self._stays_batched(source)
            if source in self._by_row and (is_avoidable or not self._has_rows_first(source)):
                yield source

    def _consumers(self) -> Iterable[Node]:
        for node in self._nodes & self._after_read:
            for user in node.users:
                if user.op == "output" or _is_size(user):
                    continue
                is_narrowed = len(node.users) == 1 and user.target in _SLICES
                is_avoidable = (self._is_large(node) or is_narrowed) and self._can_join(user)
                if is_avoidable or not self._has_rows_first(node):
                    yield user

    def _can_join(self, user: Node) -> bool:
        """Return whether a consumer can join without drawing in anything that must stay batched, or a further state."""
        upstream = _upstream([user])
        needs_further_state = upstream & self._other_reads - _upstream(self._nodes)
        return not needs_further_state and not any(map(self._stays_batched, upstream & self._after_read - self._nodes))

    def replace_by_scan(self, states: Node, slots: Node, start: Node) -> Node:
        """Put a call of `scan_rows` in the place of these nodes, and return the new contents of its columns."""
        graph = self._read.graph
        inputs = [source for source in self._sources() if source in self._by_row]
        constants = [source for source in self._sources() if source not in self._by_row]
        # A producer does not depend on the state, so any other users keep the batched original.
        results = sorted(node for node in self._nodes & self._after_read if not self._nodes.issuperset(node.users))
        arguments = [self._read, *inputs, *constants]
        name = register_recurrence(
            Recurrence(
                _graph_for_one_row(sorted(self._nodes - {self._read}), arguments, [self._written, *results]),
                [_like_one_row(argument) for argument in arguments],
                [_like_one_row(result) for result in results],
            )
        )
        with graph.inserting_before(graph.output_node()):
            scan = graph.call_function(
                torch.ops.opcarve.scan_rows.default, (states, slots, start, name, inputs, constants)
            )
            numbers = range(1 + len(results))
            columns, *replacements = (graph.call_function(operator.getitem, (scan, number)) for number in numbers)
        for result, replacement in zip(results, replacements, strict=True):
            replacement.meta = result.meta
            result.replace_all_uses_with(replacement, lambda user: user not in self._nodes)
        return columns


def _graph_for_one_row(nodes: Sequence[Node], arguments: Sequence[Node], results: Sequence[Node]) -> GraphModule:
    """Return a graph of some nodes, with 1 for the number of rows.

    Where an argument is expanded, elementwise work is done before the expansion. Eager PyTorch, which calibration and
    verification run, would otherwise spend most of a state space's step on the exponentials of equal numbers.
    """
    graph = Graph()
    copies = {argument: graph.placeholder(f"argument_{number}") for number, argument in enumerate(arguments)}
    unexpanded: dict[Node, Node] = {}
    for argument in arguments:
        traced = argument.meta["val"]
        for axis, stride in enumerate(traced.stride() if _is_fixed(traced) else ()):
            if stride == 0:
                whole = unexpanded.get(argument, copies[argument])
                unexpanded[argument] = graph.call_function(aten.slice.Tensor, (whole, axis, 0, 1))

    def copy_of(source: Node) -> Any:
        return _for_one_row(source.meta["val"]) if _is_size(source) else copies[source]

    for node in nodes:
        is_elementwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) and len(_tensors_of(node)) == 1
        if is_elementwise and not unexpanded.keys().isdisjoint(node.all_input_nodes):
            operands = map_arg((node.args, node.kwargs), lambda source: unexpanded.get(source) or copy_of(source))
            unexpanded[node] = graph.create_node(node.op, node.target, *operands)
            copies[node] = graph.call_function(aten.expand.default, (unexpanded[node], list(_like_one_row(node).shape)))
        else:
            target = _depthwise_as_sum if _is_plain_depthwise(node) else node.target
            copies[node] = graph.create_node(node.op, target, *map_arg((node.args, node.kwargs), copy_of))
    graph.output([copies[node] for node in results])
    graph.eliminate_dead_code()
    return GraphModule(torch.nn.Module(), graph)


def _simplify(graph: Graph, slots: Node) -> None:
    """Take every size from `slots`, and drop the copies and checks that a functional graph can do without."""
    traced_rows = slots.meta["val"].shape[0]
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    with graph.inserting_before(nodes[0]):
        rows = graph.call_function(aten.sym_size.int, (slots, 0))
    rows.meta["val"] = traced_rows
    for node in nodes:
        traced = node.meta.get("val")
        if _is_size(node):
            multiple = _for_one_row(traced)
            if traced.node.expr != multiple * traced_rows.node.expr:
                raise NotScannable("it has a size that is no multiple of the number of rows")
            node.target, node.args = operator.mul, (rows, multiple)
        elif node.target in _VIEWS:  # A loop's results need not have the strides that were traced.
            node.target = aten.reshape.default
        elif node.target in _COPIES:
            source = node.all_input_nodes[-1]
            if source.meta["val"].dtype == traced.dtype and str(source.meta["val"].shape) == str(traced.shape):
                node.replace_all_uses_with(source)


def _pruned(graph: Graph, placeholders: Sequence[Node]) -> Graph:
    """Return a copy with these placeholders, and with only the nodes that its result needs, each after its sources."""
    pruned = Graph()
    copies = {node: pruned.node_copy(node) for node in placeholders}

    def copy_of(node: Node) -> Node:
        if node not in copies:
            copies[node] = pruned.node_copy(node, copy_of)
        return copies[node]

    copy_of(graph.output_node())
    return pruned


def _results_of(graph: Graph) -> list[Any]:
    return list(cast(Sequence[Any], graph.output_node().args[0]))


def scan_recurrences(graph: Graph, state_count: int) -> GraphModule:
    """Turn a functional graph in which each row has its own states into one in which rows take turns at their slots.

    (*arguments, slots, *states by row) -> (*results, *new states by row)
    (*arguments, slots, table, *first columns) -> (*results, *new columns of the table)
    """
    graph = copy.deepcopy(graph)
    placeholders = list(graph.find_nodes(op="placeholder"))
    first_state = len(placeholders) - state_count
    _simplify(graph, slots=placeholders[first_state - 1])
    with graph.inserting_before(placeholders[0]):
        added = [graph.placeholder(name) for name in ("table", *(f"start_{number}" for number in range(state_count)))]
    placeholders[first_state:first_state] = added
    for number in range(state_count):
        graph = _pruned(graph, placeholders)
        placeholders = list(graph.find_nodes(op="placeholder"))
        slots, table, *starts = placeholders[first_state - 1 : first_state + len(added)]
        read, output = placeholders.pop(first_state + len(added)), graph.output_node()
        results, position = _results_of(graph), number - state_count
        written, results[position] = results[position], None
        output.args = (results,)
        body = _LoopBody(read, written, other_reads=placeholders[first_state + len(added) :])
        columns = body.replace_by_scan(table, slots, starts[number])
        results = _results_of(graph)
        results[position] = columns
        output.args = (results,)
    return GraphModule(torch.nn.Module(), _pruned(graph, placeholders))
