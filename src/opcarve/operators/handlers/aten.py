"""Defines the handler `aten`."""

from __future__ import annotations

from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

from opcarve.common.records.verdicts import Verdict
from opcarve.operators.plan import DELEGATE_CALL, Options, Runner

if TYPE_CHECKING:
    from opcarve.capture.graph.calls import Call
    from opcarve.capture.partition import Partition


class Aten:
    """This handler runs calls through PyTorch's dispatcher, and so takes any, custom operators included."""

    name = "aten"
    runs_only = True
    keeps_aliases = True

    def accepts(self, call: Call, options: Options) -> Verdict:
        if call.op == DELEGATE_CALL:
            return Verdict("unsupported", reason="it would run the original graph; put `delegate` in the order")
        return Verdict("supported")

    def prepare(self, partition: Partition, options: Options) -> Runner:
        return _EagerRunner(partition)


class _EagerRunner:
    """The runner calls a partition's FX module."""

    def __init__(self, partition: Partition) -> None:
        import torch

        self._module = partition.graph_module
        self._no_grad = torch.no_grad
        # Compiled partitions have copies too: a later change to the module must not reach only a part of the model.
        self._weights = [
            weight.detach().clone() if torch.is_tensor(weight) else weight for weight in partition.weights.values()
        ]
        # The module's graph ends with a copy of each of the partition's nodes, and then its output.
        *body, _output = self._module.graph.nodes
        copy_of = dict(zip(reversed(partition.nodes), reversed(body), strict=False))
        self._calls_by_node = {copy_of[call.node]: call for call in partition.calls if call.node in copy_of}

    def __call__(self, *inputs: Any) -> Any:
        with self._no_grad():
            return self._module.forward(*self._weights, *inputs)

    def profile(self, *inputs: Any) -> Any:
        """Run node by node, and return the results with a span for each call."""
        from torch.fx import Interpreter, Node

        from opcarve.common.records.profile import Span

        calls_by_node = self._calls_by_node
        spans = []

        class TimingInterpreter(Interpreter):
            def run_node(self, node: Node) -> Any:
                start = perf_counter_ns()
                value = super().run_node(node)
                end = perf_counter_ns()
                if call := calls_by_node.get(node):
                    spans.append(Span(call.op, (call.op,), (call.site,), start, end))
                return value

        with self._no_grad():
            return TimingInterpreter(self._module).run(*self._weights, *inputs), spans


HANDLER = Aten()
