"""This module runs a graph on many inputs in lockstep, so that each weight is read or prepared once for all of them."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from opcarve.common.torch_private.mapped import MappedTensor

MAX_LIVE_BYTES = 1 << 30
"""Runs go together while their activations take no more than this."""
_NODES_BETWEEN_CHECKS = 16


class SteppedInterpreter(Interpreter):
    """This interpreter can stop before every node of its graph."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._live_bytes: dict[Node, int] = {}

    @property
    def live_bytes(self) -> int:
        """Roughly the memory that its activations take."""
        return sum(self._live_bytes.values())

    def run_node(self, node: Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        return getattr(self, node.op)(node.target, args, kwargs)

    def steps(self, arguments: Iterable[Any]) -> Generator[Node, None, Any]:
        """Yield each node before it runs, and return the graph's result."""
        self.env, self.args_iter = {}, iter(arguments)
        try:
            for node in self.graph.nodes:
                yield node
                value = self.env[node] = self.run_node(node)
                if _takes_memory(node, value):
                    self._live_bytes[node] = value.nbytes
                for source in self.user_to_last_uses.get(node, ()):
                    del self.env[source]
                    self._live_bytes.pop(source, None)
            return value
        finally:
            self.env, self._live_bytes = {}, {}


def _takes_memory(node: Node, value: Any) -> bool:
    if node.op != "call_function" or not isinstance(value, torch.Tensor) or isinstance(value, MappedTensor):
        return False
    is_view_of_weight = getattr(node.target, "is_view", False) and node.all_input_nodes[0].op != "call_function"
    return value.layout == torch.strided and not value.is_nested and not is_view_of_weight


def run_in_lockstep(runs: Sequence[tuple[SteppedInterpreter, Iterator[Node]]]) -> None:
    """Take turns to advance runs of one graph by a node, until all have ended.

    If they take too much memory, the later half waits until the earlier has ended. So each node still meets the runs
    in their order.
    """
    running, waiting = list(runs), []
    rounds = 0
    while running:
        running = [run for run in running if next(run[1], None) is not None]
        rounds += 1
        is_due = len(running) > 1 and rounds % _NODES_BETWEEN_CHECKS == 0
        if is_due and sum(interpreter.live_bytes for interpreter, _ in running) > MAX_LIVE_BYTES:
            waiting.append(running[len(running) // 2 :])
            running = running[: len(running) // 2]
        if not running and waiting:
            running = waiting.pop()
