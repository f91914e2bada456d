"""What the compiler supports. A call's verdict comes from lowering it, exactly as `build` does."""

import logging
from collections.abc import Mapping

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from opcarve.capture.graph.calls import Call
from opcarve.capture.graph.gaps import group_gaps
from opcarve.capture.model import Captured
from opcarve.capture.pipeline import capture
from opcarve.common.records.verdicts import Verdict
from opcarve.common.torch_private.graphs import OpOverload
from opcarve.errors import LoweringError, OpcarveError, UnservedError, cause_of, first_line
from opcarve.native.frontend.cache import FrontendCache
from opcarve.native.frontend.draws import Draws, new_generator
from opcarve.native.frontend.interpret import Interpreter
from opcarve.native.frontend.lower import Lowered, lower
from opcarve.native.frontend.sizes import Sizes
from opcarve.native.frontend.variants import lower_entries
from opcarve.native.ir.building import building
from opcarve.native.ir.program import Program
from opcarve.native.lowering import LOWERINGS
from opcarve.native.lowering.registry import COMPLEX_LOWERINGS, adopt_foreign_operators

log = logging.getLogger(__name__)


def _verdict(call: Call, lowered: Lowered) -> Verdict:
    if call in lowered.refusals:
        return Verdict("unsupported", reason=lowered.refusals[call])
    operators = tuple(lowered.derived.get(call, ()))
    if operators and operators != (call.op,):
        return Verdict("decomposed", into=operators)
    return Verdict("supported", reason="computed while building" if call.constant else "")


def verdicts_of(lowered: Lowered) -> dict[Node, Verdict]:
    """Return the verdict on every call of a lowered graph, by the call's node."""
    return {call.node: _verdict(call, lowered) for call in lowered.captured.calls}


def lower_for_verdicts(program: ExportedProgram, cache: FrontendCache) -> dict[Node, Verdict]:
    """Lower a program, and return the verdict on every call. If lowering itself fails, all are `unknown`."""
    captured = capture(program)
    try:
        return verdicts_of(lower(captured, cache.decomposed(captured)))
    except Exception as error:
        unknown = Verdict("unknown", reason=f"the model cannot be lowered: {first_line(error)}")
        return {call.node: unknown for call in captured.calls}


def lower_or_refuse(entries: Mapping[str, Captured], cache: FrontendCache) -> dict[str, Lowered]:
    """Lower every entry and its variants. Calls with no lowering raise UnservedError, with the gaps of `check`."""
    log.info("lowering %d calls", sum(len(captured.calls) for captured in entries.values()))
    try:
        graphs = lower_entries(entries, cache)
    except OpcarveError:
        raise
    except Exception as error:
        raise LoweringError(
            f"the model cannot be decomposed and lowered: {cause_of(error)}; -v shows torch's log"
        ) from error
    verdicts = [(call, _verdict(call, graphs[entry])) for entry in entries for call in graphs[entry].captured.calls]
    if gaps := group_gaps((call, verdict) for call, verdict in verdicts if not verdict.ok):
        raise UnservedError(gaps)
    if reasons := [reason for lowered in graphs.values() for reason in lowered.refusals.values()]:
        raise LoweringError(f"the model cannot be built: {reasons[0]}; change it in the model")
    return graphs


def has_lowering(op: OpOverload) -> bool:
    """Return whether the operator is lowered as it is, without being decomposed."""
    adopt_foreign_operators()
    return op in LOWERINGS or op in COMPLEX_LOWERINGS


def refusal(module: GraphModule, constants: Mapping[int, torch.Tensor]) -> str | None:
    """Return why a decomposed graph cannot be lowered, or None if it can.

    Its arguments are taken for inputs, except those whose position is in `constants`.
    """
    program = Program(axis_count=0)
    interpreter = Interpreter(program, Sizes({}), (), Draws(new_generator(), allow_dropout=True))
    with building(program):
        arguments = [
            constants[position] if position in constants else interpreter.stand_in(node.meta["val"])
            for position, node in enumerate(module.graph.find_nodes(op="placeholder"))
        ]
        interpreter.run(module, arguments)
    return interpreter.refusals.get(None)
