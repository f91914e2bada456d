"""From a model and one target to every gap."""

import logging
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

from opcarve.capture.graph.calls import Call
from opcarve.capture.graph.excerpt import live_nodes
from opcarve.capture.graph.gaps import group_gaps
from opcarve.capture.model import Captured
from opcarve.common.records.check import WHOLE_MODEL, TargetResult
from opcarve.common.records.verdicts import Evidence, Gap, Stage, Verdict
from opcarve.common.worker import WorkerError
from opcarve.errors import OpcarveError, UnservedError
from opcarve.operators.catalog.declared import is_bookkeeping
from opcarve.operators.checking.attempts import Attempts
from opcarve.operators.checking.prober import Part, declared
from opcarve.operators.checking.settings import Settings
from opcarve.operators.checking.writes import with_state
from opcarve.operators.plan import Handler
from opcarve.operators.probe import ExportsAgain, JudgesModel, Probes, RunsOnDevice, calls_export, own_fault
from opcarve.operators.vendors.devices import try_calls

log = logging.getLogger(__name__)

_STAGES = get_args(Stage)
_EVIDENCE: tuple[Evidence, ...] = get_args(Evidence)


@dataclass(frozen=True)
class TargetGaps:
    result: TargetResult
    refused: Mapping[int, Verdict] = field(default_factory=dict)
    """The calls that the real tool failed on, by their place in the model."""
    settled: bool = True
    """Nothing was left unknown, so another run would find the same."""
    left_out: tuple[int, ...] | None = None
    """The calls without which the rest of the model was tried, if a tool failed on the whole."""


def _model_gap(verdict: Verdict) -> Gap:
    return Gap(WHOLE_MODEL, verdict.stage, verdict.reason, verdict.evidence, ())


def _ok(verdicts: Iterable[Verdict]) -> bool | None:
    statuses = {verdict.status for verdict in verdicts}
    if "unsupported" in statuses:
        return False
    return None if "unknown" in statuses else True


def _weakest(verdicts: Iterable[Verdict]) -> Evidence | None:
    found = {verdict.evidence for verdict in verdicts}
    return next((evidence for evidence in _EVIDENCE if evidence in found), None)


def _from_verdicts(calls: Sequence[Call], verdicts: Sequence[Verdict], *, remarks: bool) -> TargetGaps:
    pairs = list(zip(calls, verdicts, strict=True))
    gaps = group_gaps(pair for pair in pairs if not pair[1].ok)
    noted = group_gaps(pair for pair in pairs if remarks and pair[1].ok and pair[1].reason)
    return TargetGaps(TargetResult(_ok(verdicts), _weakest(verdicts) or "declared", gaps, noted))


def _by_handler(handler: Handler, model: Captured, settings: Settings) -> TargetGaps:
    """For a target with no tool to try."""
    verdicts = declared(model, handler)
    if isinstance(handler, RunsOnDevice) and not settings.quick and (device := handler.device()):
        tried = dict(try_calls(model, device, settings.timeout))
        # Assertions and arithmetic on sizes are not run, and must not weaken the evidence of the rest.
        judged = [(call, tried.get(call, each)) for call, each in zip(model.calls, verdicts, strict=True)]
        judged = [(call, each) for call, each in judged if call in tried or not is_bookkeeping(call.op)]
        return _from_verdicts([call for call, _ in judged], [each for _, each in judged], remarks=True)
    listed = _from_verdicts(model.calls, verdicts, remarks=False)
    if not isinstance(handler, ExportsAgain) or not listed.result.ok:
        return listed
    try:
        handler.require_whole_ranges(model)
    except OpcarveError as error:
        whole = (_model_gap(Verdict("unsupported", reason=str(error))),)
        return TargetGaps(TargetResult(False, "declared", error.gaps if isinstance(error, UnservedError) else whole))
    return listed


def _fixed_numbers(model: Captured) -> list[Gap]:
    """An exported file has no input for a Python number, so a caller cannot see that it is ignored."""
    return [
        _model_gap(Verdict("supported", reason=f"{name} is fixed at {value!r}; pass a tensor to let it change"))
        for name, value in model.inputs.items()
        if type(value) in (int, float)
    ]


def find_gaps(attempts: Attempts, target: str) -> TargetGaps:
    found = _gaps_of_program(attempts, target)
    # opcarve's capture gets past some things at which the user's own torch.export would stop.
    obstacles = attempts.model.notes.obstacles if calls_export(attempts.handlers[target]) else []
    if not obstacles:
        return found
    gaps = *(_model_gap(Verdict("unsupported", reason=obstacle)) for obstacle in obstacles), *found.result.gaps
    return replace(found, result=replace(found.result, ok=False, gaps=gaps))


def _gaps_of_program(attempts: Attempts, target: str) -> TargetGaps:
    handler, settings, model = attempts.handlers[target], attempts.settings, attempts.model
    try:
        if not isinstance(handler, Probes | JudgesModel):
            return _by_handler(handler, model, settings)
        if settings.quick:
            verdicts = attempts.worker.call("declared", target, timeout=settings.timeout)
            live = set().union(*map(live_nodes, {call.node.graph for call in model.calls}))
            # Every tool drops a call whose result nothing reads.
            read = [(call, verdict) for call, verdict in zip(model.calls, verdicts, strict=True) if call.node in live]
            return _from_verdicts([call for call, _ in read], [verdict for _, verdict in read], remarks=True)
        if isinstance(handler, JudgesModel):
            found = attempts.worker.call("judge", target, timeout=settings.timeout)
            attempts.worker.close()  # It may have changed the worker's copy of the model.
            return TargetGaps(TargetResult(not found.gaps, found.evidence, found.gaps, found.remarks))
        searched = _Search(attempts, target).run()
        remarks = *searched.result.remarks, *_fixed_numbers(model)
        return replace(searched, result=replace(searched.result, remarks=remarks))
    except WorkerError as error:
        gap = _model_gap(Verdict("unknown", reason=str(error)))
        return TargetGaps(TargetResult(None, None, (gap,)), settled=False)


class _Search:
    """The whole model; if it fails, each distinct call; then the model without the calls that failed."""

    def __init__(self, attempts: Attempts, target: str) -> None:
        self._attempts = attempts
        self._target = target
        self._calls = attempts.model.calls
        self._verdicts: dict[int, Verdict] = {}
        log.info("%s: trying the whole model", target)
        self._whole = attempts.verdict(target, Part())

    def run(self) -> TargetGaps:
        if self._whole.ok:
            return TargetGaps(TargetResult(True, self._whole.evidence, remarks=self._remarks(self._whole)))
        try:
            descriptions = self._attempts.descriptions
        except WorkerError as error:
            note = Verdict("unknown", reason=own_fault("try the calls one by one", error))
            result = TargetResult(_ok([self._whole]), None, (_model_gap(self._whole),), (_model_gap(note),))
            return TargetGaps(result, settled=False)
        groups: dict[str, list[int]] = {}
        for place, description in descriptions.items():
            groups.setdefault(description.signature, []).append(place)
        self._probe([group[0] for group in groups.values()], "distinct calls")
        for first, *others in groups.values():
            verdict = self._verdicts[first]
            if verdict.status == "unknown" or (not verdict.ok and verdict.stage in ("convert", "load")):
                self._verdicts.update(dict.fromkeys(others, verdict))
            elif not verdict.ok:  # It failed on its values, and the others have their own.
                self._probe(others, "calls like it")
        rest = self._rest()
        untried = [place for place in descriptions if place not in self._verdicts]
        if rest and rest.status == "unsupported" and rest.stage in ("run", "wrong") and untried:
            self._probe(untried, "repeated calls on their own values")
            rest = self._rest()
        return self._conclude(rest)

    def _locate(self, failure: Verdict) -> Gap:
        """Name the call that ends the shortest beginning of the model that fails so. Short ones are tried first."""
        left_out = self._left_out()
        places = [place for place, call in enumerate(self._calls) if not call.parent and place not in left_out]

        def fails(count: int) -> bool:
            log.info("%s: trying the first %d calls together", self._target, count)
            verdict = self._attempts.verdict(self._target, Part(without=(*left_out, *places[count:])))
            return (verdict.status, verdict.stage, verdict.reason) == (failure.status, failure.stage, failure.reason)

        if failure.status == "unknown":
            return _model_gap(failure)
        # Rounding errors add up, so a wrong result has no one call at which it begins.
        if failure.stage == "wrong":
            return with_state(_model_gap(failure), self._attempts.model)
        low, high = 0, 1
        while high < len(places) and not fails(high):
            low, high = high, min(4 * high, len(places))
        count = bisect_left(range(high), True, low + 1, key=fails)
        if count >= len(places):  # It may as well be the model's inputs or outputs as its last call.
            return _model_gap(failure)
        call = self._calls[places[count - 1]]
        return replace(_model_gap(failure), reason=f"from {call.op} on: {failure.reason}", sites=(call.site,))

    def _left_out(self) -> tuple[int, ...]:
        refused = {call for place in self._refused() for call in (self._calls[place], *_holders(self._calls[place]))}
        return tuple(place for place, call in enumerate(self._calls) if call in refused)

    def _probe(self, places: Sequence[int], what: str) -> None:
        for count, place in enumerate(places, 1):
            log.info("%s: trying %s, %d of %d: %s", self._target, what, count, len(places), self._calls[place].op)
            self._verdicts[place] = self._attempts.verdict(self._target, Part(call=place))

    def _refused(self) -> dict[int, Verdict]:
        """The failures that count. If the whole model got past a stage, no call of it fails there in its place."""
        reached = _STAGES.index(self._whole.stage)
        failed = {
            place: verdict
            for place, verdict in sorted(self._verdicts.items())
            if not verdict.ok and (verdict.status == "unknown" or _STAGES.index(verdict.stage) >= reached)
        }
        return {place: verdict for place, verdict in failed.items() if not self._only_holds(place, failed)}

    def _only_holds(self, place: int, failed: Mapping[int, Verdict]) -> bool:
        """Whether a control-flow call fails only because a call inside it does."""
        inner = [verdict for other, verdict in failed.items() if self._calls[place] in _holders(self._calls[other])]
        own = failed[place]
        earlier = all(_STAGES.index(own.stage) < _STAGES.index(verdict.stage) for verdict in inner)
        another = own.stage == "convert" and all(own.reason != verdict.reason for verdict in inner)
        return not earlier and not another

    def _rest(self) -> Verdict | None:
        """The verdict on all that is not refused, together and on its real values; None if there is nothing."""
        without = self._left_out()
        if not without:
            return self._whole
        if all(call.parent or place in without for place, call in enumerate(self._calls)):
            return None
        log.info("%s: trying the model without the calls that failed", self._target)
        return self._attempts.verdict(self._target, Part(without=without))

    def _conclude(self, rest: Verdict | None) -> TargetGaps:
        refused = self._refused()
        whole = self._whole
        if whole.status == "unknown":
            explained = any(verdict.reason == whole.reason for verdict in refused.values())
        else:
            explained = any((each.status, each.stage) == (whole.status, whole.stage) for each in refused.values())
        beyond = [] if explained else [whole]
        if rest and not rest.ok and rest.stage not in {verdict.stage for verdict in beyond}:
            beyond.append(rest)
        gaps = group_gaps((self._calls[place], verdict) for place, verdict in refused.items())
        passed = [rest] if rest and rest.ok else [verdict for verdict in self._verdicts.values() if verdict.ok]
        evidence = _weakest(passed)
        failures = [*refused.values(), *beyond]
        remarks = self._remarks(rest) if rest and rest.ok else ()
        result = TargetResult(_ok(failures), evidence, (*gaps, *map(self._locate, beyond)), remarks)
        definite = {place: verdict for place, verdict in refused.items() if verdict.status == "unsupported"}
        return TargetGaps(
            result, definite, all(each.status != "unknown" for each in (whole, *failures)), self._left_out()
        )

    def _remarks(self, passed: Verdict) -> tuple[Gap, ...]:
        """Lead each fallback that the tool reported back to the calls that the registries say it comes from."""
        if not passed.into:
            return (_model_gap(passed),) if passed.reason else ()
        verdicts = self._attempts.worker.call("declared", self._target, timeout=self._attempts.settings.timeout)
        noted, unplaced = [], set(passed.into)
        for call, verdict in zip(self._calls, verdicts, strict=True):
            if names := [name for name in (call.op, *verdict.into) if name in passed.into]:
                noted.append((call, replace(passed, reason=f"{passed.reason}: {', '.join(dict.fromkeys(names))}")))
                unplaced.difference_update(names)
        others = [replace(passed, reason=f"{passed.reason}: {name}") for name in sorted(unplaced)]
        return (*group_gaps(noted), *map(_model_gap, others))


def _holders(call: Call) -> list[Call]:
    return [call.parent, *_holders(call.parent)] if call.parent else []
