"""Defines the handler `delegate`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from opcarve.common.records.verdicts import Verdict
from opcarve.errors import InputError
from opcarve.operators.plan import DELEGATE_CALL, Options, Runner

if TYPE_CHECKING:
    from torch.fx import Node

    from opcarve.capture.graph.calls import Call
    from opcarve.capture.partition import Partition


class Delegate:
    """This handler runs a delegate call on the AOTInductor code that was packaged for it."""

    name = "delegate"
    runs_only = True
    keeps_aliases = True

    def accepts(self, call: Call, options: Options) -> Verdict:
        return (
            Verdict("supported") if call.op == DELEGATE_CALL else Verdict("unsupported", reason="not a delegate call")
        )

    def prepare(self, partition: Partition, options: Options) -> Runner:
        module = partition.graph_module
        for node in list(module.graph.nodes):
            if getattr(node.target, "__name__", "") == "executorch_call_delegate":
                node.target = _compiled_call(node, options)
                node.args = node.args[1:]  # The first was the delegate itself.
        module.recompile()
        weights = list(partition.weights.values())
        return lambda *inputs: module.forward(*weights, *inputs)


def _delegate_name(node: Node) -> str:
    """Return the name of a call's delegate. A saved graph has the name, and one in memory the lowered module."""
    lowered: Any = node.args[0]
    if isinstance(lowered, str):
        return lowered
    module = getattr(node.graph.owning_module, lowered.target)
    return f"{getattr(module, 'module_name', None) or lowered.target}-{module.backend_id}"


def _compiled_call(node: Node, options: Options) -> Runner:
    """Return a function that calls the delegate's code with the strides that it was compiled for."""
    import torch

    from opcarve.capture.eager.layouts import as_traced

    name = _delegate_name(node)
    run = options.delegates.get(name)
    if run is None:
        remedy = "give a package made by package_nativert_with_aoti_delegate, as the model or as `delegates`"
        raise InputError(f"the compiled code of the delegate {name!r} is missing; {remedy}")
    traced = [getattr(operand, "meta", {}).get("val") for operand in node.args[1:]]
    returns_several = isinstance(node.meta.get("val"), tuple | list)

    def call_delegate(*inputs: Any) -> Any:
        operands = [as_traced(value, like) for value, like in zip(inputs, traced, strict=True)]
        pairs = zip(inputs, operands, strict=True)
        copies = [(value, operand, operand.clone()) for value, operand in pairs if operand is not value]
        results = run(*operands)
        for value, copy, before in copies:
            if not torch.allclose(copy, before, rtol=0, atol=0, equal_nan=True):  # The code writes to this input.
                value.copy_(copy)
        return results if returns_several else results[0]

    return call_delegate


HANDLER = Delegate()
