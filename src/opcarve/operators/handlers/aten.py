"""PyTorch's dispatcher, which takes any call, custom operators included."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from opcarve.common.records.verdicts import Verdict
from opcarve.operators.plan import Options, Runner

if TYPE_CHECKING:
    from opcarve.capture.graph.calls import Call
    from opcarve.capture.partition import Partition


class Aten:
    name = "aten"
    runs_only = True
    keeps_aliases = True

    def accepts(self, call: Call, options: Options) -> Verdict:
        if call.op == "higher_order::executorch_call_delegate":
            return Verdict("unsupported", reason="it would run the original graph; put `delegate` in the order")
        return Verdict("supported")

    def prepare(self, piece: Partition, options: Options) -> Runner:
        return _Dispatched(piece)


class _Dispatched:
    def __init__(self, piece: Partition) -> None:
        import torch

        self._module, self._no_grad = piece.graph_module, torch.no_grad
        # Copies, as compiled pieces have: a later change to the module must not reach only a part of the model.
        self._weights = [each.detach().clone() if torch.is_tensor(each) else each for each in piece.weights.values()]
        self._calls = dict(zip(piece.nodes, list(self._module.graph.nodes)[-len(piece.nodes) - 1 :], strict=False))
        self._origins = {self._calls[call.node]: call for call in piece.calls if call.node in self._calls}

    def __call__(self, *inputs: Any) -> Any:
        with self._no_grad():
            return self._module.forward(*self._weights, *inputs)

    def profile(self, *inputs: Any) -> Any:
        from time import perf_counter_ns

        from torch.fx import Interpreter, Node

        from opcarve.common.records.profile import Span

        origins, spans = self._origins, []

        class Timing(Interpreter):
            def run_node(self, node: Node) -> Any:
                start, value, end = perf_counter_ns(), super().run_node(node), perf_counter_ns()
                if call := origins.get(node):
                    spans.append(Span(call.op, (call.op,), (call.site,), start, end))
                return value

        with self._no_grad():
            return Timing(self._module).run(*self._weights, *inputs), spans


HANDLER = Aten()
