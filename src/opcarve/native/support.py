"""What the native compiler takes. A call's verdict comes from lowering it, exactly as `build` does."""

import threading
from weakref import WeakKeyDictionary

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from opcarve.capture.calls import Call
from opcarve.capture.model import capture
from opcarve.errors import first_line
from opcarve.native.frontend.decompose import decomposition_table
from opcarve.native.frontend.lower import Lowered, lower
from opcarve.native.lowering import LOWERINGS
from opcarve.native.lowering.distributions import distribution_of
from opcarve.native.lowering.registry import COMPLEX_LOWERINGS, adopt_foreign_operators
from opcarve.records.verdicts import Verdict
from opcarve.torch_private.graphs import OpOverload, aliased_arguments, schema

_lock = threading.Lock()
_verdicts: WeakKeyDictionary[ExportedProgram, dict[Node, Verdict]] = WeakKeyDictionary()


def _judge(call: Call, lowered: Lowered) -> Verdict:
    if call in lowered.refusals:
        return Verdict("unsupported", reason=lowered.refusals[call])
    into = tuple(lowered.derived.get(call, ()))
    if into and into != (call.op,):
        return Verdict("decomposed", into=into)
    return Verdict("supported", reason="computed while building" if call.constant else "")


def remember(lowered: Lowered) -> None:
    """Keep the verdicts of a lowering that was made anyway."""
    _verdicts[lowered.captured.program] = {call.node: _judge(call, lowered) for call in lowered.captured.calls}


def verdict(call: Call) -> Verdict:
    if call.program is None:
        assert isinstance(call.node.target, OpOverload)
        return declared(call.node.target)
    with _lock:
        if call.node not in _verdicts.get(call.program, ()):
            captured = capture(call.program)
            try:
                remember(lower(captured))
            except Exception as error:
                failed = Verdict("unknown", reason=f"the model cannot be lowered: {first_line(error)}")
                _verdicts[call.program] = {each.node: failed for each in captured.calls}
        return _verdicts[call.program][call.node]


def declared(op: OpOverload) -> Verdict:
    """What can be said of an operator without a call of it."""
    adopt_foreign_operators()
    if op in LOWERINGS or op in COMPLEX_LOWERINGS:
        return Verdict("supported")
    switched = {"train", "training"} & {each.name for each in schema(op).arguments}
    if torch.Tag.nondeterministic_seeded in op.tags and not switched and not distribution_of(op):
        return Verdict("unsupported", reason="this random operator is not supported")
    if op in decomposition_table() or aliased_arguments(op):
        return Verdict("unknown", reason="it is rewritten as other operators; check a model that calls it")
    return Verdict("unsupported", reason="no native kernel")
