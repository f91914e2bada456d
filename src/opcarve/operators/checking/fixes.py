"""Tries fixes on the calls that a target refused, and writes the model with the rewrites that worked."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace

from opcarve.common.files import replacing
from opcarve.common.records.check import WHOLE_MODEL, AppliedRewrite, TargetResult
from opcarve.common.records.verdicts import Gap, Site
from opcarve.common.worker import WorkerError
from opcarve.errors import OpcarveError
from opcarve.operators.checking import rewrites
from opcarve.operators.checking.attempts import Attempts
from opcarve.operators.checking.prober import Part
from opcarve.operators.checking.search import TargetGaps
from opcarve.operators.probe import HasAlternatives, Probes

log = logging.getLogger(__name__)


def _calls_behind(attempts: Attempts, target_gaps: TargetGaps, gap: Gap) -> list[int]:
    """Return the indices of the refused calls that make up a gap."""
    return [
        index
        for index, verdict in target_gaps.refused.items()
        if (attempts.model.calls[index].op, verdict.stage, verdict.reason) == (gap.op, gap.stage, gap.reason)
    ]


def _failing_rest(attempts: Attempts, target: str, target_gaps: TargetGaps, gap: Gap) -> Part | None:
    """Return the model without its refused calls, if that is what a gap of the whole model comes from."""
    if target_gaps.left_out is None or not target_gaps.settled:
        return None
    rest = Part(without=target_gaps.left_out)
    verdict = attempts.verdict(target, rest)
    return rest if not verdict.ok and gap.reason.endswith(verdict.reason) else None


def _takes_all(attempts: Attempts, target: str, parts: Iterable[Part]) -> bool:
    return all(attempts.verdict(target, part).ok for part in parts)


def _working_alternative(attempts: Attempts, target: str, parts: list[Part]) -> str | None:
    """Return the first of the target's neighbours that takes all the parts."""
    handler = attempts.handlers[target]
    if not isinstance(handler, HasAlternatives):
        return None
    return next((neighbour for neighbour in handler.alternatives() if _takes_all(attempts, neighbour, parts)), None)


def _working_rewrite(attempts: Attempts, targets: Iterable[str], indices: list[int]) -> rewrites.Rewrite | None:
    """Return the most faithful rewrite with which every target takes all of these calls of one operator."""
    for rewrite in rewrites.candidates(attempts.model.calls[indices[0]].node):
        parts = [Part(index, rewrite) for index in indices]
        if all(_takes_all(attempts, target, parts) for target in targets):
            return rewrite
    return None


def _find_fix(attempts: Attempts, target: str, target_gaps: TargetGaps, gap: Gap) -> str | None:
    """Describe the fixes for a gap that were tried and worked, or return None if none did."""
    indices = _calls_behind(attempts, target_gaps, gap)
    rest = _failing_rest(attempts, target, target_gaps, gap) if gap.op == WHOLE_MODEL else None
    parts = [rest] if rest else [Part(index) for index in indices]
    if not parts:
        return None
    log.info("%s: trying fixes for %s", target, gap.op)
    if rest and gap.stage == "convert" and attempts.verdict(target, replace(rest, no_grad=True)).ok:
        return "run the tool under torch.no_grad()"
    fixes = []
    if alternative := _working_alternative(attempts, target, parts):
        fixes.append(f"{alternative} takes it")
    if indices and (rewrite := _working_rewrite(attempts, [target], indices)):
        fixes.append(f"{rewrite} (--fix does)")
    return "; or ".join(fixes) or None


def with_fixes(attempts: Attempts, target: str, target_gaps: TargetGaps) -> TargetResult:
    """Return the target's result, in which each gap names the fixes that work."""
    result = target_gaps.result
    gaps = tuple(replace(gap, fix=gap.fix or _find_fix(attempts, target, target_gaps, gap)) for gap in result.gaps)
    return replace(result, gaps=gaps)


def _choose_rewrites(attempts: Attempts, by_target: Mapping[str, TargetGaps]) -> dict[int, rewrites.Rewrite]:
    """Choose a rewrite for each refused call that has one, and prefer one that suits every tool."""
    targets_with_tools = [target for target in by_target if isinstance(attempts.handlers[target], Probes)]
    chosen = {}
    for target, target_gaps in by_target.items():
        for index in target_gaps.refused:
            if index not in chosen and (for_this_target := _working_rewrite(attempts, [target], [index])):
                chosen[index] = _working_rewrite(attempts, targets_with_tools, [index]) or for_this_target
    return chosen


def write_fixed(
    attempts: Attempts, by_target: Mapping[str, TargetGaps], path: str | os.PathLike[str]
) -> tuple[AppliedRewrite, ...]:
    """Write the model with its refused calls rewritten, and return the rewrites."""
    chosen = _choose_rewrites(attempts, by_target)
    log.info("writing and verifying %s", os.fspath(path))
    with replacing(path) as draft:
        try:
            attempts.worker.call("write_rewritten", chosen, draft, timeout=attempts.settings.timeout)
        except WorkerError as error:
            raise OpcarveError(f"{path} was not written: {error}; check without --fix to see the gaps") from error
        finally:
            attempts.worker.close()
    sites_by_rewrite: dict[tuple[str, str], list[Site]] = {}
    for index, rewrite in sorted(chosen.items()):
        call = attempts.model.calls[index]
        sites_by_rewrite.setdefault((call.op, str(rewrite)), []).append(call.site)
    return tuple(
        AppliedRewrite(op, description, tuple(dict.fromkeys(sites)))
        for (op, description), sites in sites_by_rewrite.items()
    )
