"""Delegate calls, which run the AOTInductor code that was packaged for them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from opcarve.common.records.verdicts import Verdict
from opcarve.errors import InputError
from opcarve.operators.plan import Options, Runner

if TYPE_CHECKING:
    from torch.fx import Node

    from opcarve.capture.graph.calls import Call
    from opcarve.capture.partition import Partition

_OP = "higher_order::executorch_call_delegate"


class Delegate:
    name = "delegate"
    runs_only = True
    keeps_aliases = True

    def accepts(self, call: Call, options: Options) -> Verdict:
        return Verdict("supported") if call.op == _OP else Verdict("unsupported", reason="not a delegate call")

    def prepare(self, piece: Partition, options: Options) -> Runner:
        module = piece.graph_module
        for node in list(module.graph.nodes):
            if getattr(node.target, "__name__", "") == "executorch_call_delegate":
                node.target, node.args = _compiled(node, options), node.args[1:]
        module.recompile()
        weights = list(piece.weights.values())
        return lambda *inputs: module.forward(*weights, *inputs)


def _name(node: Node) -> str:
    """A saved graph names its delegate; one in memory holds the lowered module."""
    lowered: Any = node.args[0]
    if isinstance(lowered, str):
        return lowered
    module = getattr(node.graph.owning_module, lowered.target)
    return f"{getattr(module, 'module_name', None) or lowered.target}-{module.backend_id}"


def _compiled(node: Node, options: Options) -> Runner:
    import torch

    from opcarve.capture.eager.layouts import as_traced

    if (run := options.delegates.get(name := _name(node))) is None:
        remedy = "give a package made by package_nativert_with_aoti_delegate, as the model or as `delegates`"
        raise InputError(f"the compiled code of the delegate {name!r} is missing; {remedy}")
    traced = [getattr(each, "meta", {}).get("val") for each in node.args[1:]]
    several = isinstance(node.meta.get("val"), tuple | list)

    def call_delegate(*inputs: Any) -> Any:
        given = [(value, as_traced(value, like)) for value, like in zip(inputs, traced, strict=True)]
        copied = [(value, laid, laid.clone()) for value, laid in given if laid is not value]
        results = run(*(laid for _, laid in given))
        for value, laid, before in copied:
            if not torch.allclose(laid, before, rtol=0, atol=0, equal_nan=True):  # The code writes to this input.
                value.copy_(laid)
        return results if several else results[0]

    return call_delegate


HANDLER = Delegate()
