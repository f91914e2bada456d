"""Finds which values share memory, and which calls must therefore stay out of a compiled partition."""

import operator
from collections.abc import Collection, Iterator, Sequence

import torch
from torch.fx import Graph, Node, map_arg

from opcarve.capture.graph.calls import op_name, written_nodes
from opcarve.common.torch_private.graphs import OpOverload, aliased_arguments, named_arguments, pytree
from opcarve.common.torch_private.programs import storage_of

AliasGroup = frozenset[Node]
"""An alias group holds the nodes whose values may share one piece of memory."""


def _aliased_inputs(node: Node) -> list[Node]:
    """Return the arguments that a call's result may share memory with."""
    if node.op != "call_function":
        return []
    if node.target is operator.getitem:
        return [source for source in node.all_input_nodes[:1] if _aliased_inputs(source)]
    if not isinstance(node.target, OpOverload):
        return node.all_input_nodes if op_name(node.target).startswith("higher_order::wrap") else []
    declared: list[Node] = []
    arguments = named_arguments(node.target, node.args, node.kwargs)
    map_arg([arguments[name] for name in aliased_arguments(node.target)], declared.append)
    # Some operators, such as dropout when it is off, return their argument without their schema saying so.
    storages = set(map(storage_of, pytree.tree_leaves(node.meta.get("val")))) - {None}
    return declared + [source for source in node.all_input_nodes if storage_of(source.meta.get("val")) in storages]


class Aliases:
    """This is the alias analysis of one graph."""

    def __init__(self, graph: Graph) -> None:
        self.group: dict[Node, AliasGroup] = {node: frozenset([node]) for node in graph.nodes}
        self._views = {node for node in graph.nodes if _aliased_inputs(node)}
        for view in self._views:
            merged = self.group[view].union(*(self.group[source] for source in _aliased_inputs(view)))
            self.group |= dict.fromkeys(merged, merged)
        self.writes = {
            node: {self.group[written] for written in written_nodes(node)}
            for node in graph.nodes
            if node.op == "call_function"
        }
        """It holds the groups that each call writes to."""
        self.written = set[AliasGroup]().union(*self.writes.values())

    def live_after(self, group: AliasGroup, done: Collection[Node]) -> set[Node]:
        """Return the members that exist once the nodes in `done` have run, and that something can still read."""
        return {
            member
            for member in group
            if member.op == "placeholder" or (member in done and any(user not in done for user in member.users))
        }

    def hazards(self, nodes: Sequence[Node], done: Collection[Node], escaping: bool) -> Iterator[tuple[Node, str]]:
        """Yield, with the reason, each call that would act otherwise if `nodes` took and returned separate tensors.

        `done` holds `nodes` and all that ran before. `escaping` says that the caller may write to the outputs.
        """
        inside = set(nodes)
        touched = dict.fromkeys(self.group[value] for node in nodes for value in (node, *node.all_input_nodes))
        for group in touched:
            yield from self._hazards_in(group, inside, done, escaping)

    def _hazards_in(
        self, group: AliasGroup, inside: set[Node], done: Collection[Node], escaping: bool
    ) -> Iterator[tuple[Node, str]]:
        users = {user for member in group for user in member.users}
        writers = {user for user in users if group in self.writes.get(user, ())}
        inputs = {member for member in group - inside if not inside.isdisjoint(member.users)}
        views_inside = group & self._views & inside

        live = self.live_after(group, done)
        is_returned = any(user.op == "output" for user in users)
        is_written_later = not writers.issubset(done) or (escaping and is_returned)
        if is_written_later and len(live) > 1 and live & inside:
            for view in views_inside:
                yield view, "its result shares memory that is written later"

        for writer in writers & inside:
            changes_strides = torch.Tag.inplace_view in getattr(writer.target, "tags", ())
            if len(inputs) > 1 or (inputs and changes_strides):
                yield writer, "it changes a tensor that another partition has a view of"

        as_strided_calls = {user for user in users if "as_strided" in op_name(user.target)}
        if as_strided_calls and (inputs or as_strided_calls - inside):
            for node in views_inside | (as_strided_calls & inside):
                yield node, "as_strided needs the memory layout that eager PyTorch has"
