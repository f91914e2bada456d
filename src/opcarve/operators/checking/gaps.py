"""Finds every gap of a model on one target, in the best way that the target's handler offers."""

from collections.abc import Mapping
from dataclasses import replace

from opcarve.capture.graph.calls import Call
from opcarve.capture.graph.gaps import group_gaps
from opcarve.capture.model import Captured
from opcarve.common.records.check import TargetResult
from opcarve.common.records.verdicts import Gap, Verdict
from opcarve.common.worker import WorkerError
from opcarve.errors import OpcarveError, UnservedError
from opcarve.operators.catalog.declared import is_bookkeeping
from opcarve.operators.checking.attempts import Attempts
from opcarve.operators.checking.prober import declared_verdicts, live_nodes_of
from opcarve.operators.checking.search import GapSearch, TargetGaps, all_ok, weakest_evidence, whole_model_gap
from opcarve.operators.checking.settings import Settings
from opcarve.operators.plan import Handler
from opcarve.operators.probe import ExportsAgain, JudgesModel, Probes, RunsOnDevice, calls_export
from opcarve.operators.vendors.devices import try_calls


def find_gaps(attempts: Attempts, target: str) -> TargetGaps:
    """Return the gaps of the attempts' model on the target, without fixes."""
    target_gaps = _gaps_of_program(attempts, target)
    # opcarve's capture gets past some things at which the user's own torch.export would stop.
    obstacles = attempts.model.notes.obstacles if calls_export(attempts.handlers[target]) else []
    if not obstacles:
        return target_gaps
    export_gaps = tuple(whole_model_gap(Verdict("unsupported", reason=obstacle)) for obstacle in obstacles)
    result = replace(target_gaps.result, ok=False, gaps=export_gaps + target_gaps.result.gaps)
    return replace(target_gaps, result=result)


def _gaps_of_program(attempts: Attempts, target: str) -> TargetGaps:
    handler = attempts.handlers[target]
    try:
        if not isinstance(handler, Probes | JudgesModel):
            return TargetGaps(_without_a_tool(handler, attempts.model, attempts.settings))
        if attempts.settings.quick:
            return TargetGaps(_from_registries(attempts, target))
        if isinstance(handler, JudgesModel):
            findings = attempts.worker.call("judge", target, timeout=attempts.settings.timeout)
            attempts.worker.close()  # The handler may have changed the worker's copy of the model.
            return TargetGaps(TargetResult(not findings.gaps, findings.evidence, findings.gaps, findings.remarks))
        searched = GapSearch(attempts, target).run()
        remarks = (*searched.result.remarks, *_fixed_number_remarks(attempts.model))
        return replace(searched, result=replace(searched.result, remarks=remarks))
    except WorkerError as error:
        gap = whole_model_gap(Verdict("unknown", reason=str(error)))
        return TargetGaps(TargetResult(None, None, (gap,)), settled=False)


def _result_of(verdicts: Mapping[Call, Verdict], *, with_remarks: bool) -> TargetResult:
    """Group the verdicts on single calls into gaps, and the reasons of passing ones into remarks."""
    gaps = group_gaps((call, verdict) for call, verdict in verdicts.items() if not verdict.ok)
    remarks = group_gaps((call, verdict) for call, verdict in verdicts.items() if verdict.ok and verdict.reason)
    evidence = weakest_evidence(verdicts.values()) or "declared"
    return TargetResult(all_ok(verdicts.values()), evidence, gaps, remarks if with_remarks else ())


def _without_a_tool(handler: Handler, model: Captured, settings: Settings) -> TargetResult:
    """Check a target that has no tool to try, by its handler's verdicts or on its device."""
    verdicts = dict(zip(model.calls, declared_verdicts(model, handler), strict=True))
    if isinstance(handler, RunsOnDevice) and not settings.quick and (device := handler.device()):
        executed = dict(try_calls(model, device, settings.timeout))
        # Assertions and arithmetic on sizes are not run, and must not weaken the evidence of the rest.
        relevant = [call for call in model.calls if call in executed or not is_bookkeeping(call.op)]
        return _result_of({call: executed.get(call, verdicts[call]) for call in relevant}, with_remarks=True)
    result = _result_of(verdicts, with_remarks=False)
    if isinstance(handler, ExportsAgain) and result.ok:
        try:
            handler.require_whole_ranges(model)
        except UnservedError as error:
            return TargetResult(False, "declared", error.gaps)
        except OpcarveError as error:
            return TargetResult(False, "declared", (whole_model_gap(Verdict("unsupported", reason=str(error))),))
    return result


def _from_registries(attempts: Attempts, target: str) -> TargetResult:
    """Check a target for `--quick`, without its tool. Every tool drops a call whose result nothing reads."""
    verdicts = attempts.worker.call("declared", target, timeout=attempts.settings.timeout)
    live = live_nodes_of(attempts.model)
    pairs = zip(attempts.model.calls, verdicts, strict=True)
    return _result_of({call: verdict for call, verdict in pairs if call.node in live}, with_remarks=True)


def _fixed_number_remarks(model: Captured) -> list[Gap]:
    """Warn of each Python number among the inputs. An exported file has no input for it, and so ignores a new value."""
    return [
        whole_model_gap(Verdict("supported", reason=f"{name} is fixed at {value!r}; pass a tensor to let it change"))
        for name, value in model.inputs.items()
        if type(value) in (int, float)
    ]
