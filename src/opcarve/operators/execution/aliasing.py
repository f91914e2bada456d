"""Which values share memory, and which calls must therefore stay out of a compiled piece."""

import operator
from collections.abc import Collection, Iterator, Sequence

import torch
from torch.fx import Graph, Node, map_arg

from opcarve.capture.graph.calls import op_name, written_nodes
from opcarve.common.torch_private.graphs import OpOverload, aliased_arguments, named_arguments, pytree
from opcarve.common.torch_private.programs import storage_of


def _viewed(node: Node) -> list[Node]:
    """The arguments that a call's result may share memory with."""
    if node.op != "call_function":
        return []
    if node.target is operator.getitem:
        return [each for each in node.all_input_nodes[:1] if _viewed(each)]
    if not isinstance(node.target, OpOverload):
        return node.all_input_nodes if op_name(node.target).startswith("higher_order::wrap") else []
    found: list[Node] = []
    arguments = named_arguments(node.target, node.args, node.kwargs)
    map_arg([arguments[name] for name in aliased_arguments(node.target)], found.append)
    # Some operators, such as dropout when it is off, return their argument without their schema saying so.
    own = set(map(storage_of, pytree.tree_leaves(node.meta.get("val")))) - {None}
    return found + [each for each in node.all_input_nodes if storage_of(each.meta.get("val")) in own]


class Aliases:
    def __init__(self, graph: Graph) -> None:
        self.group = {node: frozenset([node]) for node in graph.nodes}
        """Each node, with all that may share its memory."""
        self._views = {node for node in graph.nodes if _viewed(node)}
        for node in self._views:
            merged = self.group[node].union(*(self.group[each] for each in _viewed(node)))
            self.group |= dict.fromkeys(merged, merged)
        self.writes = {
            node: {self.group[each] for each in written_nodes(node)}
            for node in graph.nodes
            if node.op == "call_function"
        }
        self.written = set().union(*self.writes.values())

    def needed_after(self, group: frozenset[Node], done: Collection[Node]) -> set[Node]:
        """The members that exist once the nodes in `done` have run, and that something can still read."""
        existing = (each for each in group if each in done or each.op == "placeholder")
        return {each for each in existing if each.op == "placeholder" or any(u not in done for u in each.users)}

    def hazards(self, nodes: Sequence[Node], done: Collection[Node], escaping: bool) -> Iterator[tuple[Node, str]]:
        """A compiled piece takes and returns separate tensors. These of its calls would then act otherwise.

        `done` holds `nodes` and all that ran before. `escaping` says that the caller may write to the outputs.
        """
        inside = set(nodes)
        touched = dict.fromkeys(self.group[each] for node in nodes for each in (node, *node.all_input_nodes))
        for group in touched:
            users = {user for each in group for user in each.users}
            writers = {user for user in users if group in self.writes.get(user, ())}
            given = {each for each in group - inside if not inside.isdisjoint(each.users)}
            live = self.needed_after(group, done)
            later = not writers.issubset(done) or (escaping and any(user.op == "output" for user in users))
            if later and len(live) > 1 and live & inside:
                yield from (
                    (each, "its result shares memory that is written later") for each in group & inside & self._views
                )
            for writer in writers & inside:
                if len(given) > 1 or (given and torch.Tag.inplace_view in getattr(writer.target, "tags", ())):
                    yield writer, "it changes a tensor that another piece has a view of"
            by_address = {user for user in users if "as_strided" in op_name(user.target)}
            if by_address and (given or by_address - inside):
                reason = "as_strided needs the memory layout that eager PyTorch has"
                yield from ((each, reason) for each in ((group & self._views) | by_address) & inside)
