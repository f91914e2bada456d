"""What the native compiler takes. A call's verdict comes from lowering it, exactly as `build` does."""

import threading
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from opcarve.capture.graph.calls import Call
from opcarve.capture.model import capture
from opcarve.common.records.verdicts import Verdict
from opcarve.common.torch_private.graphs import OpOverload
from opcarve.errors import first_line
from opcarve.native.frontend.draws import Draws, new_generator
from opcarve.native.frontend.interpret import Interpreter
from opcarve.native.frontend.lower import Lowered, lower
from opcarve.native.frontend.sizes import Sizes
from opcarve.native.ir.building import building
from opcarve.native.ir.program import Program
from opcarve.native.lowering import LOWERINGS
from opcarve.native.lowering.registry import COMPLEX_LOWERINGS, adopt_foreign_operators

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
    assert call.program is not None
    with _lock:
        if call.node not in _verdicts.get(call.program, ()):
            captured = capture(call.program)
            try:
                remember(lower(captured))
            except Exception as error:
                failed = Verdict("unknown", reason=f"the model cannot be lowered: {first_line(error)}")
                _verdicts[call.program] = {each.node: failed for each in captured.calls}
        return _verdicts[call.program][call.node]


def has_lowering(op: OpOverload) -> bool:
    adopt_foreign_operators()
    return op in LOWERINGS or op in COMPLEX_LOWERINGS


def refusal(module: GraphModule, constants: Mapping[int, torch.Tensor]) -> str | None:
    """Why a decomposed graph cannot be lowered, or None. Its arguments are inputs, but for those in `constants`."""
    program = Program(axis_count=0)
    interpreter = Interpreter(program, Sizes({}), (), Draws(new_generator(), allow_dropout=True))
    with building(program):
        arguments = [
            constants[place] if place in constants else interpreter.stand_in(node.meta["val"])
            for place, node in enumerate(module.graph.find_nodes(op="placeholder"))
        ]
        interpreter.run(module, arguments)
    return interpreter.refusals.get(None)
