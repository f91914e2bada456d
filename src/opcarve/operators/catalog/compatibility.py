"""Decides whether the installation that a snapshot describes can run a call, or a whole model."""

from typing import Any

import torch
from torch.fx import Node

from opcarve.capture.graph.calls import Call
from opcarve.capture.graph.gaps import group_gaps
from opcarve.capture.model import Captured
from opcarve.common.records.census import Snapshot
from opcarve.common.records.verdicts import Verdict
from opcarve.common.torch_private import dispatcher
from opcarve.common.torch_private.graphs import OpOverload, named_arguments, schema
from opcarve.common.torch_private.schemas import parse_schema
from opcarve.operators.catalog.snapshots import runs_on_cpu
from opcarve.operators.oplists.compatibility import gaps_of
from opcarve.operators.probe import Findings
from opcarve.operators.vendors.pytorch import selection as pytorch_selection


def _why_absent(snapshot: Snapshot, name: str) -> str | None:
    """Return why the snapshot cannot run the operator on the CPU, or None if it can."""
    recorded = snapshot.operators.get(name)
    if recorded is None or recorded.schema is None:
        base_name = name.partition(".")[0]
        overloads = [
            op for op, operator in snapshot.operators.items() if operator.schema and op.partition(".")[0] == base_name
        ]
        return f"the snapshot has no schema for {name}" + (f", only for {', '.join(overloads)}" if overloads else "")
    if runs_on_cpu(snapshot, name):
        return None
    # An operator for quantised or sparse tensors has no dense kernel in this installation either.
    installed = dispatcher.registrations(name)
    if installed and "CPU" not in dispatcher.computed_table(name, only="CPU"):
        layout_keys = {key for key in installed.keys if key.endswith("CPU") and not key.startswith("Auto")}
        if not layout_keys or layout_keys & recorded.keys:
            return None
    note = "; its BackendSelect kernel only chooses a backend" if "BackendSelect" in recorded.keys else ""
    return f"the snapshot has no CPU kernel for {name}{note}"


def _fits(value: Any, installed_type: Any, recorded_type: Any) -> bool:
    """Return whether a value that this torch takes as one type is valid for the snapshot's type."""
    if isinstance(recorded_type, torch.OptionalType) and value is None:
        return True
    if isinstance(installed_type, torch.OptionalType) and value is not None:
        installed_type = installed_type.getElementType()
    return bool(installed_type.isSubtypeOf(recorded_type))


def _schema_verdict(node: Node, recorded_schema: torch.FunctionSchema) -> Verdict:
    """Hold a call against the snapshot's schema. Arguments are matched by name, as an exported program stores them."""
    assert isinstance(node.target, OpOverload)
    installed_schema = schema(node.target)
    values = named_arguments(node.target, node.args, node.kwargs)
    recorded_arguments = {argument.name: argument for argument in recorded_schema.arguments}
    problems, changed_defaults = [], []
    for index, argument in enumerate(installed_schema.arguments):
        name = argument.name
        value = values[name]
        recorded = recorded_arguments.get(name)
        is_left_out = index >= len(node.args) and name not in node.kwargs
        if recorded is None:
            if not (argument.has_default_value() and value == argument.default_value):
                problems.append(f"does not know the argument {name}")
        elif is_left_out and not recorded.has_default_value():
            problems.append(f"requires the argument {name}")
        elif is_left_out:
            if recorded.default_value != value:
                changed_defaults.append(f"{name}={recorded.default_value!r}, not {value!r}")
        elif not _fits(value, argument.type, recorded.type):
            problems.append(f"takes {name} as {recorded.type}, not {argument.type}")
    for name, recorded in recorded_arguments.items():
        if name not in values and not recorded.has_default_value():
            problems.append(f"requires the argument {name}")
    if _return_types(installed_schema) != _return_types(recorded_schema):
        problems.append("returns other values")
    if problems:
        return Verdict("unsupported", reason=f"the snapshot's schema {' and '.join(problems)}", stage="load")
    if changed_defaults:
        reason = f"the snapshot's schema defaults to {'; '.join(changed_defaults)}"
        return Verdict("unsupported", reason=reason, stage="wrong")
    return Verdict("supported")


def _return_types(function_schema: torch.FunctionSchema) -> list[str]:
    return [str(result.type) for result in function_schema.returns]


def call_verdict(snapshot: Snapshot, call: Call) -> Verdict:
    """Say whether the snapshot has a CPU kernel for the call, and a schema that takes its arguments."""
    if not isinstance(call.node.target, OpOverload):
        return Verdict("supported", reason="Python runs it, with no kernel")
    if call.op not in snapshot.operators and dispatcher.registrations(call.op) is None:
        return Verdict("unknown", reason="a TorchScript built-in, which no snapshot records")
    if reason := _why_absent(snapshot, call.op):
        return Verdict("unsupported", reason=reason, stage="load")
    text = snapshot.operators[call.op].schema or ""
    if text == str(schema(call.node.target)):
        return Verdict("supported")
    recorded_schema = parse_schema(text)
    if recorded_schema is None:
        return Verdict("unsupported", reason=f"the snapshot's schema has types unknown here: {text}", stage="load")
    return _schema_verdict(call.node, recorded_schema)


def find_gaps(model: Captured, snapshot: Snapshot) -> Findings:
    """Find what the snapshot lacks of the model's own calls, and of the operators that their kernels call."""
    verdicts = [(call, call_verdict(snapshot, call)) for call in model.calls]
    gaps = group_gaps((call, verdict) for call, verdict in verdicts if verdict.status == "unsupported")
    remarks = group_gaps((call, verdict) for call, verdict in verdicts if verdict.status == "unknown")
    model_ops = {call.op for call in model.calls}
    unmet = []
    for need in pytorch_selection.usual_needs(model):
        if need.name not in model_ops and (reason := _why_absent(snapshot, need.name)):
            unmet.append((need, reason))
    inner_gaps = gaps_of(unmet)
    # What a kernel calls is known for this release only. Another's kernels may do without it.
    if snapshot.versions.get("torch", "").partition("+")[0] == torch.__version__.partition("+")[0]:
        return Findings("declared", gaps + inner_gaps, remarks)
    return Findings("declared", gaps, remarks + inner_gaps)
