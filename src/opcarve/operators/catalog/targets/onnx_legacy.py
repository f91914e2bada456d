"""Declares what the legacy ONNX exporter takes.

Its registry alone cannot tell: the tracer renames aliases, passes remove some operators, and symbolic functions refuse
some arguments. Exporting one call takes milliseconds, so the exporter itself is asked.
"""

import inspect
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.fx import Node

from opcarve.capture.graph.calls import Call, is_random
from opcarve.common.records.ops import Symbolic
from opcarve.common.records.verdicts import Verdict
from opcarve.common.torch_private import onnx_registries
from opcarve.common.torch_private.decompositions import is_dispatched
from opcarve.common.torch_private.graphs import OpOverload, pytree, schema
from opcarve.operators.catalog import samples
from opcarve.operators.catalog.declared import is_bookkeeping
from opcarve.operators.catalog.opinfo import sample_calls
from opcarve.operators.catalog.overloads import overload_named, written_arguments
from opcarve.operators.catalog.partial_support import ONLY_CONSTANTS, combined_verdict
from opcarve.operators.catalog.samples import Sample
from opcarve.operators.catalog.targets.onnx import is_stub
from opcarve.operators.vendors.onnx.opsets import LEGACY_OPSETS, opset_text
from opcarve.operators.vendors.reasons import reason_for

_REFUSED_ARGUMENT = re.compile(r"Unsupported: ONNX export of|ONNX export does NOT support")
"""A symbolic function says this when it will not take an argument's value."""
_NEEDS_DATA = re.compile("constant|dynamic|unknown|accessible")
"""A refusal with one of these words may be owed to the tensors' missing data."""
_OTHER_OVERLOAD = re.compile(r"positional argument|mismatch between the number of arguments|alias_analysis")
"""A symbolic function raises this when it is given an overload that it was not written for."""
_ERASED_CASTS = {
    "aten::Bool",
    "aten::Float",
    "aten::Int",
    "aten::FloatImplicit",
    "aten::IntImplicit",
    "aten::ScalarImplicit",
    "prim::NumToTensor",
}
"""A pass drops these casts between numbers and tensors, since ONNX has only tensors."""
_REMOVED = "the exporter removes it or computes it away"

_call_verdicts: dict[str, Verdict] = {}
"""Calls with the same operator, arguments and opset are exported once."""


class _OneCall(torch.nn.Module):
    """This model makes one call, whose last tensors are `constants` and whose others are inputs.

    It passes a spare input through, so that there is always an input and an output to trace.
    """

    def __init__(self, op: OpOverload, sample: Sample, constants: Sequence[torch.Tensor] = ()) -> None:
        super().__init__()
        self.op = op
        self.sample = sample
        self.constants = constants

    def forward(self, spare: torch.Tensor, *inputs: torch.Tensor) -> list[torch.Tensor]:
        written = written_arguments(self.op)
        arguments = samples.with_tensors(self.sample, (*inputs, *self.constants))
        arguments |= {name: pytree.tree_map_only(torch.Tensor, torch.clone, arguments.get(name)) for name in written}
        results = pytree.tree_leaves([samples.call(self.op, arguments), [arguments[name] for name in written]])
        return [spare, *(result for result in results if isinstance(result, torch.Tensor))]


def _export_error(
    op: OpOverload, sample: Sample, tensors: list[torch.Tensor], opset: int, input_count: int
) -> Exception | None:
    """Return what the exporter raises when the call's first `input_count` tensors are inputs and the rest constants."""
    model = _OneCall(op, sample, tensors[input_count:])
    args = (torch.ones(1), *tensors[:input_count])
    try:
        torch.onnx.export(model, args, io.BytesIO(), dynamo=False, opset_version=opset)  # type: ignore[arg-type]
    except Exception as error:
        return error
    return None


def _traced_names(op: OpOverload, sample: Sample, tensors: list[torch.Tensor]) -> tuple[str, ...] | None:
    """Return the operators that the tracer records for the call, or None if it cannot trace it."""
    try:
        nodes = onnx_registries.traced_nodes(_OneCall(op, sample), (torch.ones(1), *tensors))
    except Exception:
        return None
    scaffolding = ("prim::", "aten::clone") if schema(op).is_mutable else ("prim::",)
    return tuple(dict.fromkeys(name for name, _ in nodes if not name.startswith(scaffolding)))


def _symbolic_function(op: str, opset: int) -> Callable[..., Any] | None:
    """Look an operator up as the exporter does: without its overload, and `relu_` also as `relu`."""
    name = op.partition(".")[0]
    functional = name.removesuffix("_")
    return onnx_registries.legacy_function(name, opset) or onnx_registries.legacy_function(functional, opset)


def _listed_opsets(op: str) -> list[int]:
    """Return the opsets at which the operator has a symbolic function that is no stub."""
    functions = {opset: _symbolic_function(op, opset) for opset in LEGACY_OPSETS}
    return [opset for opset, function in functions.items() if function and not is_stub(function)]


def registry_verdict(op: str, opset: int) -> Verdict:
    """Return what the registry of symbolic functions alone says of the operator."""
    if op.partition(".")[0] in _ERASED_CASTS:
        return Verdict("decomposed", reason=_REMOVED)
    listed_opsets = _listed_opsets(op)
    if opset in listed_opsets:
        return Verdict("supported")
    if listed_opsets:
        return Verdict("unsupported", reason=f"converted only at opset {opset_text(listed_opsets)}")
    if any(_symbolic_function(op, any_opset) for any_opset in LEGACY_OPSETS):
        return Verdict("unsupported", reason="its symbolic function only raises")
    return Verdict("unsupported", reason="no conversion at any opset")


def _first_unlisted(op: str, traced_names: Sequence[str], opset: int) -> Verdict | None:
    """Return the registry's refusal of the first traced operator that it lacks, or None if it has them all."""
    for name in traced_names:
        verdict = registry_verdict(name, opset)
        if verdict.ok:
            continue
        if name == op.partition(".")[0]:
            return verdict
        return replace(verdict, reason=f"traced as {name}: {verdict.reason}", into=(name,))
    return None


def _accepted(op: str, traced_names: tuple[str, ...] | None, opset: int) -> Verdict:
    """Return the verdict on a call that exports: it is listed itself, or it becomes what the tracer recorded."""
    verdict = registry_verdict(op, opset)
    if verdict.ok:
        return verdict
    parts = tuple(name for name in traced_names or () if name != op.partition(".")[0])
    return Verdict("decomposed", reason="" if parts else _REMOVED, into=parts)


def _sample_verdict(name: str, op: OpOverload, sample: Sample, opset: int) -> Verdict:
    """Export one sample call on real tensors."""
    tensors = samples.filled_tensors(sample)
    listed = registry_verdict(name, opset)
    error = _export_error(op, sample, tensors, opset, input_count=len(tensors))
    if error is None and listed.ok:
        return listed
    traced_names = _traced_names(op, sample, tensors)
    if error is None:
        return _accepted(name, traced_names, opset)
    if refusal := _first_unlisted(name, traced_names or [name], opset):
        return refusal
    if len(tensors) > 1 and _export_error(op, sample, tensors, opset, input_count=1) is None:
        return replace(_accepted(name, traced_names, opset), partial=True, reason=ONLY_CONSTANTS)
    reason = reason_for(error)
    if _OTHER_OVERLOAD.search(reason) or any(parameter.is_out for parameter in schema(op).arguments):
        return Verdict("unsupported", reason=f"its symbolic function is for another overload: {reason}")
    parts = traced_names if traced_names and not listed.ok else ()
    return Verdict("unsupported", reason=reason, into=parts, partial=True)


@cache
def operator_verdict(name: str, opset: int) -> Verdict:
    """Return the verdict on an operator in general, from its sample calls or else from the registry."""
    op = overload_named(name)
    if op is not None and (calls := sample_calls(name)):
        return combined_verdict(op, calls, lambda sample: _sample_verdict(name, op, sample, opset))
    verdict = registry_verdict(name, opset)
    if op is not None and not verdict.ok and not is_dispatched(op):
        return replace(verdict, reason=f"only a scripted model holds it, and there it has {verdict.reason}")
    return verdict


def opsets(name: str) -> list[int]:
    """Return the opsets with a symbolic function for the operator, or for what the tracer records in its place."""
    op = overload_named(name)
    listed_opsets = _listed_opsets(name)
    if listed_opsets or op is None or not sample_calls(name):
        return listed_opsets
    sample = sample_calls(name)[0]
    traced_names = _traced_names(op, sample, samples.filled_tensors(sample)) or [name]
    return [opset for opset in LEGACY_OPSETS if all(opset in _listed_opsets(traced) for traced in traced_names)]


def _is_folded(call: Call) -> bool:
    """Return whether the call follows from literals alone. The exporter folds those, but nothing with weights."""
    if call.program is None or call.parent:
        return False
    specs = call.program.graph_signature.input_specs
    variables = {spec.arg.name for spec in specs if spec.kind is not InputKind.CONSTANT_TENSOR}
    ancestors: set[Node] = set()
    pending = [call.node]
    while pending:
        node = pending.pop()
        if node not in ancestors:
            ancestors.add(node)
            pending += node.all_input_nodes
    return not any(node.name in variables or is_random(node) for node in ancestors)


def call_verdict(call: Call, opset: int) -> Verdict:
    """Return the verdict on a model's call, which is exported on tensors without data."""
    op = call.node.target
    # The exporter traces the module itself, and never sees what torch.export adds.
    if is_bookkeeping(call.op) or call.op.startswith(("aten::lift_fresh", "higher_order::wrap")):
        return Verdict("supported")
    if not isinstance(op, OpOverload):
        return registry_verdict(call.op, opset)
    sample = samples.sample_of(call)
    key = repr((op, sample, opset))
    if key not in _call_verdicts:
        _call_verdicts[key] = _verdict_without_data(call.op, op, sample, opset)
    if not _call_verdicts[key].ok and _is_folded(call):
        return Verdict("supported")
    return _call_verdicts[key]


def _verdict_without_data(name: str, op: OpOverload, sample: Sample, opset: int) -> Verdict:
    tensors = [spec.empty("meta") for spec in samples.specs_in(sample)]
    traced_names = _traced_names(op, sample, tensors)
    if traced_names is None:
        return registry_verdict(name, opset)
    error = _export_error(op, sample, tensors, opset, input_count=len(tensors))
    if error is None:
        return _accepted(name, traced_names, opset)
    if refusal := _first_unlisted(name, traced_names, opset):
        return refusal
    reason = reason_for(error)
    if _REFUSED_ARGUMENT.match(reason) and not _NEEDS_DATA.search(reason):
        return Verdict("unsupported", reason=reason)
    # Any other failure may come from the missing data, or from an argument that the model holds as a constant.
    return _accepted(name, traced_names, opset)


def symbolic(op: str, opset: int) -> Symbolic | None:
    """Return the parameters of the operator's symbolic function at this opset, or else at the newest that has one."""
    candidates = (_symbolic_function(op, tried) for tried in (opset, *reversed(LEGACY_OPSETS)))
    functions = [function for function in candidates if function]
    if not functions:
        return None
    function = next((function for function in functions if not is_stub(function)), functions[0])
    required, optional = [], []
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            optional.append(str(parameter.replace(annotation=parameter.empty)))
        elif parameter.default is not parameter.empty:
            optional.append(f"{parameter.name}={parameter.default!r}")
        elif index > 0:  # The first is the graph being built.
            required.append(parameter.name)
    return Symbolic(tuple(required), tuple(optional))
