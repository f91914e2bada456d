"""Can the installation that a snapshot describes run this call, or this model?"""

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


def _absence(snapshot: Snapshot, name: str) -> str | None:
    theirs, ours = snapshot.operators.get(name), dispatcher.registrations(name)
    if theirs is None or theirs.schema is None:
        family = name.partition(".")[0]
        others = [key for key, each in snapshot.operators.items() if each.schema and key.partition(".")[0] == family]
        return f"the snapshot has no schema for {name}" + (f", only for {', '.join(others)}" if others else "")
    if runs_on_cpu(snapshot, name):
        return None
    # An operator for quantized or sparse tensors has no dense kernel here either.
    if ours and "CPU" not in dispatcher.computed_table(name, only="CPU"):
        special = {key for key in ours.keys if key.endswith("CPU") and not key.startswith("Auto")}
        if not special or special & theirs.keys:
            return None
    accident = "; its BackendSelect kernel only chooses a backend" if "BackendSelect" in theirs.keys else ""
    return f"the snapshot has no CPU kernel for {name}{accident}"


def _fits(value: Any, ours: Any, theirs: Any) -> bool:
    if isinstance(theirs, torch.OptionalType) and value is None:
        return True
    if isinstance(ours, torch.OptionalType) and value is not None:
        ours = ours.getElementType()
    return bool(ours.isSubtypeOf(theirs))


def _argument_problem(node: Node, theirs: torch.FunctionSchema) -> Verdict | None:
    """Arguments are matched by name, as an exported program stores them."""
    assert isinstance(node.target, OpOverload)
    ours, values = schema(node.target), named_arguments(node.target, node.args, node.kwargs)
    known = {argument.name: argument for argument in theirs.arguments}
    problems, changed = [], []
    for place, argument in enumerate(ours.arguments):
        name, value, other = argument.name, values[argument.name], known.get(argument.name)
        default = argument.has_default_value() and value == argument.default_value
        left_out = place >= len(node.args) and name not in node.kwargs
        if other is None:
            problems += [] if default else [f"does not know the argument {name}"]
        elif left_out and not other.has_default_value():
            problems.append(f"requires the argument {name}")
        elif left_out:
            changed += [] if other.default_value == value else [f"{name}={other.default_value!r}, not {value!r}"]
        elif not _fits(value, argument.type, other.type):
            problems.append(f"takes {name} as {other.type}, not {argument.type}")
    required = [name for name, each in known.items() if name not in values and not each.has_default_value()]
    problems += [f"requires the argument {name}" for name in required]
    if [str(each.type) for each in ours.returns] != [str(each.type) for each in theirs.returns]:
        problems.append("returns other values")
    if problems:
        return Verdict("unsupported", reason=f"the snapshot's schema {' and '.join(problems)}", stage="load")
    if changed:
        return Verdict("unsupported", reason=f"the snapshot's schema defaults to {'; '.join(changed)}", stage="wrong")
    return None


def call_verdict(snapshot: Snapshot, call: Call) -> Verdict:
    if not isinstance(call.node.target, OpOverload):
        return Verdict("supported", reason="Python runs it, with no kernel")
    if call.op not in snapshot.operators and dispatcher.registrations(call.op) is None:
        return Verdict("unknown", reason="a TorchScript built-in, which no snapshot records")
    if absent := _absence(snapshot, call.op):
        return Verdict("unsupported", reason=absent, stage="load")
    text = snapshot.operators[call.op].schema or ""
    if text == str(schema(call.node.target)):
        return Verdict("supported")
    if (theirs := parse_schema(text)) is None:
        return Verdict("unsupported", reason=f"the snapshot's schema has types unknown here: {text}", stage="load")
    return _argument_problem(call.node, theirs) or Verdict("supported")


def judge(model: Captured, snapshot: Snapshot) -> Findings:
    verdicts = [(call, call_verdict(snapshot, call)) for call in model.calls]
    gaps = group_gaps(each for each in verdicts if each[1].status == "unsupported")
    remarks = group_gaps(each for each in verdicts if each[1].status == "unknown")
    own = {call.op for call in model.calls}
    needs = [need for need in pytorch_selection.usual_needs(model) if need.name not in own]
    inner = gaps_of((need, absent) for need in needs if (absent := _absence(snapshot, need.name)))
    # What a kernel calls is known for this release only. Another's kernels may do without it.
    if snapshot.versions.get("torch", "").partition("+")[0] == torch.__version__.partition("+")[0]:
        return Findings("declared", gaps + inner, remarks)
    return Findings("declared", gaps, remarks + inner)
