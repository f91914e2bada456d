"""Groups calls that have a handler each into partitions, in the order that they run.

FX's CapabilityBasedPartitioner serves one backend at a time and sees only data flow. Here there are several, and
writes in place, random numbers and custom operators must keep their order too.
"""

import heapq
import operator
from collections import defaultdict
from collections.abc import Collection, Mapping

from torch.fx import Node

from opcarve.capture.graph.calls import bodies, is_random, op_name
from opcarve.operators.execution.aliasing import Aliases, AliasGroup


def has_effects(node: Node) -> bool:
    """Return whether a call may do more than compute its result and write to its arguments."""
    if subgraphs := bodies(node):
        return any(
            has_effects(inner) for body in subgraphs for inner in body.graph.nodes if inner.op == "call_function"
        )
    name = op_name(node.target)
    return is_random(node) or name == "aten::_print" or not name.startswith(("aten::", "python::", "prims::"))


def _predecessors(nodes: Collection[Node], aliases: Aliases) -> dict[Node, set[Node]]:
    """Return the nodes that each must follow: its inputs, conflicting uses of its memory, and the previous effect."""
    predecessors: dict[Node, set[Node]] = {}
    last_write: dict[AliasGroup, Node] = {}
    reads_since_write: dict[AliasGroup, list[Node]] = defaultdict(list)
    last_effect = None
    for node in nodes:
        predecessors[node] = earlier = {source for source in node.all_input_nodes if source in nodes}
        if node.target is operator.getitem:
            continue
        for group in {aliases.group[source] for source in node.all_input_nodes} & aliases.written:
            if group in last_write:
                earlier.add(last_write[group])
            if group in aliases.writes[node]:
                earlier.update(reads_since_write.pop(group, ()))
                last_write[group] = node
            else:
                reads_since_write[group].append(node)
        if has_effects(node):
            if last_effect is not None:
                earlier.add(last_effect)
            last_effect = node
    return predecessors


def group_by_handler(owners: Mapping[Node, str], aliases: Aliases) -> list[tuple[str, list[Node]]]:
    """Return each partition's handler and nodes. `owners` gives each node's handler, in the graph's order.

    This is a topological sort in which a handler goes on for as long as any of its calls is ready. The next handler
    is the one whose ready call comes first in the graph.
    """
    nodes = list(owners)
    index_of = {node: index for index, node in enumerate(nodes)}
    waiting_for = _predecessors(owners, aliases)
    successors: dict[Node, list[Node]] = defaultdict(list)
    ready: dict[str, list[int]] = defaultdict(list)  # Each handler has a heap of indices.
    for node, predecessors in waiting_for.items():
        for predecessor in predecessors:
            successors[predecessor].append(node)
        if not predecessors:
            ready[owners[node]].append(index_of[node])
    groups = []
    while any(ready.values()):
        _, handler = min((heap[0], name) for name, heap in ready.items() if heap)
        group = []
        while ready[handler]:
            node = nodes[heapq.heappop(ready[handler])]
            group.append(node)
            for successor in successors[node]:
                waiting_for[successor].remove(node)
                if not waiting_for[successor]:
                    heapq.heappush(ready[owners[successor]], index_of[successor])
        groups.append((handler, group))
    return groups
