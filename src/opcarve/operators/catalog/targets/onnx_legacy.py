"""What the legacy ONNX exporter takes.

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
from opcarve.common.torch_private.graphs import OpOverload, aliased_arguments, pytree, schema
from opcarve.operators.catalog import samples
from opcarve.operators.catalog.declared import is_bookkeeping, sample_of
from opcarve.operators.catalog.opinfo import sample_calls
from opcarve.operators.catalog.overloads import overload_named
from opcarve.operators.catalog.partial_support import ONLY_CONSTANTS, combined
from opcarve.operators.catalog.samples import Sample
from opcarve.operators.catalog.targets.onnx import is_stub
from opcarve.operators.vendors.onnx.opsets import LEGACY_OPSETS, opset_text
from opcarve.operators.vendors.reasons import reason_for

_REFUSED_ARGUMENT = re.compile(r"Unsupported: ONNX export of|ONNX export does NOT support")
"""How a symbolic function says that it will not take an argument's value."""
_OTHER_OVERLOAD = re.compile(r"positional argument|mismatch between the number of arguments|alias_analysis")
"""What it raises when it is given an overload that it was not written for."""
_ERASED = {f"aten::{name}" for name in ("Bool", "Float", "Int", "FloatImplicit", "IntImplicit", "ScalarImplicit")}
_ERASED.add("prim::NumToTensor")
"""Casts between numbers and tensors, which a pass drops since ONNX has only tensors."""
_REMOVED = "the exporter removes it or computes it away"


class _OneCall(torch.nn.Module):
    """A model that makes one call. The call's last tensors are `constants`, and the others are inputs."""

    def __init__(self, op: OpOverload, sample: Sample, constants: Sequence[torch.Tensor] = ()) -> None:
        super().__init__()
        self.op, self.sample, self.constants = op, sample, constants

    def forward(self, spare: torch.Tensor, *inputs: torch.Tensor) -> list[torch.Tensor]:
        written = [name for name, writes in aliased_arguments(self.op).items() if writes]
        arguments = samples.with_tensors(self.sample, (*inputs, *self.constants))
        arguments |= {name: pytree.tree_map_only(torch.Tensor, torch.clone, arguments.get(name)) for name in written}
        results = pytree.tree_leaves([samples.call(self.op, arguments), [arguments[name] for name in written]])
        return [spare, *(result for result in results if isinstance(result, torch.Tensor))]


def _export_error(
    op: OpOverload, sample: Sample, tensors: list[torch.Tensor], inputs: int, opset: int
) -> Exception | None:
    """What the exporter raises when the call's first tensors are inputs and the rest constants."""
    model, args = _OneCall(op, sample, tensors[inputs:]), (torch.ones(1), *tensors[:inputs])
    try:
        torch.onnx.export(model, args, io.BytesIO(), dynamo=False, opset_version=opset)  # type: ignore[arg-type]
    except Exception as error:
        return error
    return None


def _traced_names(op: OpOverload, sample: Sample, tensors: list[torch.Tensor]) -> tuple[str, ...] | None:
    """The operators that the tracer records for the call, or None if it cannot trace it."""
    try:
        nodes = onnx_registries.traced_nodes(_OneCall(op, sample), (torch.ones(1), *tensors))
    except Exception:
        return None
    own = ("prim::", "aten::clone") if schema(op).is_mutable else ("prim::",)
    return tuple(dict.fromkeys(name for name, _ in nodes if not name.startswith(own)))


def _function(op: str, opset: int) -> Callable[..., Any] | None:
    """The exporter looks a name up without its overload, and takes `relu_` for `relu`."""
    name = op.partition(".")[0]
    functional = name.removesuffix("_")
    return onnx_registries.legacy_function(name, opset) or onnx_registries.legacy_function(functional, opset)


def _listed_opsets(op: str) -> list[int]:
    return [opset for opset in LEGACY_OPSETS if (found := _function(op, opset)) and not is_stub(found)]


def by_registry(op: str, opset: int) -> Verdict:
    opsets = _listed_opsets(op)
    if op.partition(".")[0] in _ERASED:
        return Verdict("decomposed", reason=_REMOVED)
    if opset in opsets:
        return Verdict("supported")
    if opsets:
        return Verdict("unsupported", reason=f"converted only at opset {opset_text(opsets)}")
    stub = any(_function(op, other) for other in LEGACY_OPSETS)
    return Verdict("unsupported", reason="its symbolic function only raises" if stub else "no conversion at any opset")


def _first_unlisted(op: str, names: Sequence[str], opset: int) -> Verdict | None:
    for name in names:
        if not (verdict := by_registry(name, opset)).ok:
            is_own = name == op.partition(".")[0]
            return verdict if is_own else replace(verdict, reason=f"traced as {name}: {verdict.reason}", into=(name,))
    return None


def _taken(op: str, names: tuple[str, ...] | None, opset: int) -> Verdict:
    if (listed := by_registry(op, opset)).ok:
        return listed
    others = tuple(name for name in names or () if name != op.partition(".")[0])
    return Verdict("decomposed", reason="" if others else _REMOVED, into=others)


def _of_sample(name: str, op: OpOverload, sample: Sample, opset: int) -> Verdict:
    tensors = [outline.filled() for outline in samples.outlines_in(sample)]
    error = _export_error(op, sample, tensors, len(tensors), opset)
    names = None if error is None and by_registry(name, opset).ok else _traced_names(op, sample, tensors)
    if error is None:
        return _taken(name, names, opset)
    if unlisted := _first_unlisted(name, names or [name], opset):
        return unlisted
    if len(tensors) > 1 and _export_error(op, sample, tensors, 1, opset) is None:
        return replace(_taken(name, names, opset), partial=True, reason=ONLY_CONSTANTS)
    reason = reason_for(error)
    if _OTHER_OVERLOAD.search(reason) or any(parameter.is_out for parameter in schema(op).arguments):
        return Verdict("unsupported", reason=f"its symbolic function is for another overload: {reason}")
    into = () if by_registry(name, opset).ok else names or ()
    return Verdict("unsupported", reason=reason, into=into, partial=True)


@cache
def of_operator(name: str, opset: int) -> Verdict:
    op = overload_named(name)
    if op is None or not (calls := sample_calls(name)):
        verdict = by_registry(name, opset)
        if op is not None and not verdict.ok and not is_dispatched(op):
            return replace(verdict, reason=f"only a scripted model holds it, and there it has {verdict.reason}")
        return verdict
    return combined(op, calls, lambda sample: _of_sample(name, op, sample, opset))


def opsets(name: str) -> list[int]:
    """The opsets with a symbolic function for the operator, or for what the tracer records in its place."""
    op, listed = overload_named(name), _listed_opsets(name)
    if listed or op is None or not (calls := sample_calls(name)):
        return listed
    names = _traced_names(op, calls[0], [outline.filled() for outline in samples.outlines_in(calls[0])]) or [name]
    return [opset for opset in LEGACY_OPSETS if all(opset in _listed_opsets(traced) for traced in names)]


def _is_folded(call: Call) -> bool:
    """Whether the call follows from literals alone. The exporter computes those, but not what follows from weights."""
    if call.program is None or call.parent:
        return False
    specs = call.program.graph_signature.input_specs
    variables = {spec.arg.name for spec in specs if spec.kind is not InputKind.CONSTANT_TENSOR}
    seen: set[Node] = set()
    waiting = [call.node]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += node.all_input_nodes
    return not any(node.name in variables or is_random(node) for node in seen)


_CALLS: dict[str, Verdict] = {}


def of_call(call: Call, opset: int) -> Verdict:
    """The verdict on a model's call, which is tried on tensors without data."""
    op = call.node.target
    # The exporter traces the module itself, and never sees what torch.export adds.
    if is_bookkeeping(call.op) or call.op.startswith(("aten::lift_fresh", "higher_order::wrap")):
        return Verdict("supported")
    if not isinstance(op, OpOverload):
        return by_registry(call.op, opset)
    sample = sample_of(call)
    if (key := repr((op, sample, opset))) not in _CALLS:
        _CALLS[key] = _without_data(call.op, op, sample, opset)
    if not _CALLS[key].ok and _is_folded(call):
        return Verdict("supported")
    return _CALLS[key]


def _without_data(name: str, op: OpOverload, sample: Sample, opset: int) -> Verdict:
    tensors = [
        torch.empty(outline.shape, dtype=outline.dtype, device="meta") for outline in samples.outlines_in(sample)
    ]
    names = _traced_names(op, sample, tensors)
    if names is None:
        return by_registry(name, opset)
    error = _export_error(op, sample, tensors, len(tensors), opset)
    if error is None:
        return _taken(name, names, opset)
    if unlisted := _first_unlisted(name, names, opset):
        return unlisted
    # Any other failure may come from the missing data, or from an argument that the model holds as a constant.
    reason = reason_for(error)
    if _REFUSED_ARGUMENT.match(reason) and not re.search("constant|dynamic|unknown|accessible", reason):
        return Verdict("unsupported", reason=reason)
    return _taken(name, names, opset)


def symbolic(op: str, opset: int) -> Symbolic | None:
    """The symbolic function's own parameters at this opset, or else at the newest that has one."""
    found = [function for tried in (opset, *reversed(LEGACY_OPSETS)) if (function := _function(op, tried))]
    if not found:
        return None
    function = next((function for function in found if not is_stub(function)), found[0])
    required, optional = [], []
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            optional.append(str(parameter.replace(annotation=parameter.empty)))
        elif parameter.default is not parameter.empty:
            optional.append(f"{parameter.name}={parameter.default!r}")
        elif place:  # The first is the graph being built.
            required.append(parameter.name)
    return Symbolic(tuple(required), tuple(optional))
