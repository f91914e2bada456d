"""Narrows a real tool's failure on a whole model down to the calls that cause it."""

import logging
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

from opcarve.capture.graph.calls import Call
from opcarve.capture.graph.gaps import group_gaps
from opcarve.common.records.check import WHOLE_MODEL, TargetResult
from opcarve.common.records.verdicts import Evidence, Gap, Stage, Verdict
from opcarve.common.worker import WorkerError
from opcarve.operators.checking.attempts import Attempts
from opcarve.operators.checking.prober import CallFingerprint, Part
from opcarve.operators.checking.state_gaps import with_state_sites
from opcarve.operators.probe import internal_fault

log = logging.getLogger(__name__)

_STAGES = get_args(Stage)
_EVIDENCE_WEAKEST_FIRST: tuple[Evidence, ...] = get_args(Evidence)
_PREFIX_GROWTH = 4
"""Each prefix of the model that passes is followed by one this many times as long."""


@dataclass(frozen=True)
class TargetGaps:
    """A `TargetGaps` holds one target's result, and what the search learnt that finding fixes needs."""

    result: TargetResult
    refused: Mapping[int, Verdict] = field(default_factory=dict)
    """The real tool failed on these calls, which are given by their index in the model."""
    settled: bool = True
    """Nothing was left unknown, so another run would find the same."""
    left_out: tuple[int, ...] | None = None
    """If the tool failed on the whole model, the rest was tried without these calls."""


def whole_model_gap(verdict: Verdict) -> Gap:
    """Return the verdict as a gap, or a remark, that belongs to no single call."""
    return Gap(WHOLE_MODEL, verdict.stage, verdict.reason, verdict.evidence, ())


def all_ok(verdicts: Iterable[Verdict]) -> bool | None:
    """Return False if any verdict is a refusal, or else None if any is unknown, or else True."""
    statuses = {verdict.status for verdict in verdicts}
    if "unsupported" in statuses:
        return False
    return None if "unknown" in statuses else True


def weakest_evidence(verdicts: Iterable[Verdict]) -> Evidence | None:
    """Return the evidence that stands behind all the verdicts, or None if there are none."""
    return min((verdict.evidence for verdict in verdicts), key=_EVIDENCE_WEAKEST_FIRST.index, default=None)


def _enclosing_calls(call: Call) -> list[Call]:
    """Return the control-flow calls that hold a call, the innermost first."""
    return [call.parent, *_enclosing_calls(call.parent)] if call.parent else []


def _fails_earlier(verdict: Verdict, than: Verdict) -> bool:
    return _STAGES.index(verdict.stage) < _STAGES.index(than.stage)


class GapSearch:
    """The search tries the whole model; if that fails, each distinct call; and then the model without those that fail.

    Calls are named by their index in the model.
    """

    def __init__(self, attempts: Attempts, target: str) -> None:
        self._attempts = attempts
        self._target = target
        self._calls = attempts.model.calls
        self._call_verdicts: dict[int, Verdict] = {}
        log.info("%s: trying the whole model", target)
        self._whole = attempts.verdict(target, Part())

    def run(self) -> TargetGaps:
        """Search, and return the target's gaps."""
        if self._whole.ok:
            return TargetGaps(TargetResult(True, self._whole.evidence, remarks=self._remarks(self._whole)))
        try:
            fingerprints = self._attempts.fingerprints
        except WorkerError as error:
            remark = whole_model_gap(Verdict("unknown", reason=internal_fault("try the calls one by one", error)))
            result = TargetResult(all_ok([self._whole]), None, (whole_model_gap(self._whole),), (remark,))
            return TargetGaps(result, settled=False)
        self._try_distinct_calls(fingerprints)
        rest = self._try_the_rest()
        untried = [index for index in fingerprints if index not in self._call_verdicts]
        if rest and rest.status == "unsupported" and rest.stage in ("run", "wrong") and untried:
            self._try_alone(untried, "repeated calls on their own values")
            rest = self._try_the_rest()
        return self._conclude(rest)

    def _try_alone(self, indices: Sequence[int], label: str) -> None:
        for number, index in enumerate(indices, 1):
            log.info("%s: trying %s, %d of %d: %s", self._target, label, number, len(indices), self._calls[index].op)
            self._call_verdicts[index] = self._attempts.verdict(self._target, Part(call=index))

    def _try_distinct_calls(self, fingerprints: Mapping[int, CallFingerprint]) -> None:
        """Try the first call of each signature, and the others too where the failure may depend on their values."""
        by_signature: dict[str, list[int]] = {}
        for index, fingerprint in fingerprints.items():
            by_signature.setdefault(fingerprint.signature, []).append(index)
        self._try_alone([indices[0] for indices in by_signature.values()], "distinct calls")
        for first, *repeats in by_signature.values():
            verdict = self._call_verdicts[first]
            if verdict.ok:
                continue
            if verdict.status == "unknown" or verdict.stage in ("convert", "load"):
                self._call_verdicts.update(dict.fromkeys(repeats, verdict))
            else:
                self._try_alone(repeats, "calls like it")

    def _try_the_rest(self) -> Verdict | None:
        """Try all that is not refused, together and on its real values. Return None if nothing is left."""
        left_out = self._left_out()
        if not left_out:
            return self._whole
        if not self._remaining(left_out):
            return None
        log.info("%s: trying the model without the calls that failed", self._target)
        return self._attempts.verdict(self._target, Part(without=left_out))

    def _refused(self) -> dict[int, Verdict]:
        """Return the failures that count. One at a stage that the whole model got past comes from being tried alone."""
        failures = {
            index: verdict
            for index, verdict in sorted(self._call_verdicts.items())
            if not verdict.ok and (verdict.status == "unknown" or not _fails_earlier(verdict, self._whole))
        }
        return {index: verdict for index, verdict in failures.items() if self._fails_by_itself(index, failures)}

    def _fails_by_itself(self, index: int, failures: Mapping[int, Verdict]) -> bool:
        """Return False for a control-flow call that fails only because a call inside it does."""
        failure = failures[index]
        inner_failures = [
            verdict for inner, verdict in failures.items() if self._calls[index] in _enclosing_calls(self._calls[inner])
        ]
        if all(_fails_earlier(failure, verdict) for verdict in inner_failures):
            return True
        return failure.stage == "convert" and all(failure.reason != verdict.reason for verdict in inner_failures)

    def _left_out(self) -> tuple[int, ...]:
        """Return the refused calls and the control flow around them."""
        refused = {self._calls[index] for index in self._refused()}
        left_out = refused.union(*map(_enclosing_calls, refused))
        return tuple(index for index, call in enumerate(self._calls) if call in left_out)

    def _remaining(self, left_out: tuple[int, ...]) -> list[int]:
        """Return the other calls of the main graph."""
        return [index for index, call in enumerate(self._calls) if not call.parent and index not in left_out]

    def _unexplained(self, refused: Mapping[int, Verdict], rest: Verdict | None) -> list[Verdict]:
        """Return the failures of the whole model and of the rest that no single call accounts for."""
        whole = self._whole
        if whole.status == "unknown":
            is_explained = any(verdict.reason == whole.reason for verdict in refused.values())
        else:
            is_explained = any(
                verdict.status == whole.status and verdict.stage == whole.stage for verdict in refused.values()
            )
        unexplained = [] if is_explained else [whole]
        if rest and not rest.ok and (is_explained or rest.stage != whole.stage):
            unexplained.append(rest)
        return unexplained

    def _conclude(self, rest: Verdict | None) -> TargetGaps:
        refused = self._refused()
        unexplained = self._unexplained(refused, rest)
        failures = [*refused.values(), *unexplained]
        if rest and rest.ok:
            evidence: Evidence | None = rest.evidence
            remarks = self._remarks(rest)
        else:
            evidence = weakest_evidence(verdict for verdict in self._call_verdicts.values() if verdict.ok)
            remarks = ()
        call_gaps = group_gaps((self._calls[index], verdict) for index, verdict in refused.items())
        return TargetGaps(
            result=TargetResult(all_ok(failures), evidence, (*call_gaps, *map(self._locate, unexplained)), remarks),
            refused={index: verdict for index, verdict in refused.items() if verdict.status == "unsupported"},
            settled=all(verdict.status != "unknown" for verdict in (self._whole, *failures)),
            left_out=self._left_out(),
        )

    def _locate(self, failure: Verdict) -> Gap:
        """Return a failure of calls together as a gap, at the last call of the shortest prefix that fails so."""
        gap = whole_model_gap(failure)
        if failure.status == "unknown":
            return gap
        # Rounding errors add up, so a wrong result has no one call at which it begins.
        if failure.stage == "wrong":
            return with_state_sites(gap, self._attempts.model)
        left_out = self._left_out()
        remaining = self._remaining(left_out)

        def prefix_fails(length: int) -> bool:
            log.info("%s: trying the first %d calls together", self._target, length)
            verdict = self._attempts.verdict(self._target, Part(without=(*left_out, *remaining[length:])))
            return (verdict.status, verdict.stage, verdict.reason) == (failure.status, failure.stage, failure.reason)

        # Short prefixes convert quickly, so they are tried first, and the bisection stays below the first that fails.
        passing, failing = 0, 1
        while failing < len(remaining) and not prefix_fails(failing):
            passing = failing
            failing = min(_PREFIX_GROWTH * failing, len(remaining))
        length = bisect_left(range(failing), True, lo=passing + 1, key=prefix_fails)
        if length >= len(remaining):  # It may as well be the model's inputs or outputs as its last call.
            return gap
        call = self._calls[remaining[length - 1]]
        return replace(gap, reason=f"from {call.op} on: {failure.reason}", sites=(call.site,))

    def _remarks(self, passed: Verdict) -> tuple[Gap, ...]:
        """Return a passing verdict's remarks. Each fallback goes to the calls that the registries trace it to."""
        fallbacks = passed.into
        if not fallbacks:
            return (whole_model_gap(passed),) if passed.reason else ()
        declared = self._attempts.worker.call("declared", self._target, timeout=self._attempts.settings.timeout)
        call_remarks = []
        unattributed = set(fallbacks)
        for call, verdict in zip(self._calls, declared, strict=True):
            if names := [name for name in dict.fromkeys((call.op, *verdict.into)) if name in fallbacks]:
                call_remarks.append((call, replace(passed, reason=f"{passed.reason}: {', '.join(names)}")))
                unattributed.difference_update(names)
        model_remarks = [replace(passed, reason=f"{passed.reason}: {name}") for name in sorted(unattributed)]
        return (*group_gaps(call_remarks), *map(whole_model_gap, model_remarks))
