"""From a handler for each call to pieces in the order that they run.

FX's CapabilityBasedPartitioner serves one backend at a time and sees only data flow. Here there are several, and
writes in place, random numbers and custom operators must keep their order too.
"""

import heapq
import operator
from collections import defaultdict
from collections.abc import Mapping

from torch.fx import Node

from opcarve.capture.graph.calls import bodies, is_random, op_name
from opcarve.operators.execution.aliasing import Aliases


def has_effects(node: Node) -> bool:
    """Whether a call may do more than compute its result and write to its arguments."""
    if inner := bodies(node):
        return any(has_effects(each) for body in inner for each in body.graph.nodes if each.op == "call_function")
    name = op_name(node.target)
    return is_random(node) or name == "aten::_print" or not name.startswith(("aten::", "python::", "prims::"))


def _predecessors(owners: Mapping[Node, str], aliases: Aliases) -> dict[Node, set[Node]]:
    before: dict[Node, set[Node]] = {}
    last_write: dict[frozenset[Node], Node] = {}
    reads: dict[frozenset[Node], list[Node]] = defaultdict(list)
    last_effect: list[Node] = []
    for node in owners:
        before[node] = needs = {each for each in node.all_input_nodes if each in owners}
        if node.target is operator.getitem:
            continue
        for group in {aliases.group[each] for each in node.all_input_nodes} & aliases.written:
            needs.update([last_write[group]] if group in last_write else [])
            if group in aliases.writes[node]:
                needs.update(reads.pop(group, ()))
                last_write[group] = node
            else:
                reads[group].append(node)
        if has_effects(node):
            needs.update(last_effect)
            last_effect = [node]
    return before


def partition(owners: Mapping[Node, str], aliases: Aliases) -> list[tuple[str, list[Node]]]:
    """A handler keeps its turn for as long as any of its calls is ready. `owners` is in the graph's order."""
    nodes = list(owners)
    place = {node: number for number, node in enumerate(nodes)}
    waiting = _predecessors(owners, aliases)
    followers: dict[Node, list[Node]] = defaultdict(list)
    ready: dict[str, list[int]] = defaultdict(list)
    for node, needs in waiting.items():
        for each in needs:
            followers[each].append(node)
        if not needs:
            ready[owners[node]].append(place[node])
    pieces = []
    while any(ready.values()):
        _, handler = min((queue[0], name) for name, queue in ready.items() if queue)
        taken = []
        while ready[handler]:
            taken.append(node := nodes[heapq.heappop(ready[handler])])
            for follower in followers[node]:
                waiting[follower].remove(node)
                if not waiting[follower]:
                    heapq.heappush(ready[owners[follower]], place[follower])
        pieces.append((handler, taken))
    return pieces
