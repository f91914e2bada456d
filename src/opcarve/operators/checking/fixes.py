"""Trying fixes on the calls that a target refused, and writing the model with those that worked."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace

from opcarve.common.files import replacing
from opcarve.common.records.check import WHOLE_MODEL, AppliedRewrite, TargetResult
from opcarve.common.records.verdicts import Gap
from opcarve.common.worker import WorkerError
from opcarve.errors import OpcarveError
from opcarve.operators.checking import rewrites
from opcarve.operators.checking.attempts import Attempts
from opcarve.operators.checking.gaps import TargetGaps
from opcarve.operators.checking.prober import Part
from opcarve.operators.probe import HasAlternatives, Probes

log = logging.getLogger(__name__)


def _places(attempts: Attempts, found: TargetGaps, gap: Gap) -> list[int]:
    return [
        place
        for place, verdict in found.refused.items()
        if (attempts.model.calls[place].op, verdict.stage, verdict.reason) == (gap.op, gap.stage, gap.reason)
    ]


def _works(attempts: Attempts, target: str, parts: Iterable[Part]) -> bool:
    return all(attempts.verdict(target, part).ok for part in parts)


def _working_rewrite(attempts: Attempts, targets: Iterable[str], places: list[int]) -> rewrites.Rewrite | None:
    for rewrite in rewrites.candidates(attempts.model.calls[places[0]].node):
        if all(_works(attempts, target, (Part(place, rewrite) for place in places)) for target in targets):
            return rewrite
    return None


def _fix(attempts: Attempts, target: str, found: TargetGaps, gap: Gap) -> str | None:
    places = _places(attempts, found, gap)
    parts = [Part(place) for place in places]
    if gap.op == WHOLE_MODEL and found.left_out is not None and found.settled:
        rest = Part(without=found.left_out)
        verdict = attempts.verdict(target, rest)
        parts = [rest] if not verdict.ok and gap.reason.endswith(verdict.reason) else []
    if not parts:
        return None
    log.info("%s: trying fixes for %s", target, gap.op)
    if not places and gap.stage == "convert" and _works(attempts, target, [replace(parts[0], no_grad=True)]):
        return "run the tool under torch.no_grad()"
    handler, fixes = attempts.handlers[target], []
    for other in handler.alternatives() if isinstance(handler, HasAlternatives) else ():
        if _works(attempts, other, parts):
            fixes.append(f"{other} takes it")
            break
    if places and (rewrite := _working_rewrite(attempts, [target], places)):
        fixes.append(f"{rewrite} (--fix does)")
    return "; or ".join(fixes) or None


def with_fixes(attempts: Attempts, target: str, found: TargetGaps) -> TargetResult:
    gaps = tuple(replace(gap, fix=gap.fix or _fix(attempts, target, found, gap)) for gap in found.result.gaps)
    return replace(found.result, gaps=gaps)


def write_fixed(
    attempts: Attempts, by_target: Mapping[str, TargetGaps], path: str | os.PathLike[str]
) -> tuple[AppliedRewrite, ...]:
    """Write the model with each refused call rewritten, by a rewrite that suits every tool if there is one."""
    tried = [target for target in by_target if isinstance(attempts.handlers[target], Probes)]
    chosen: dict[int, rewrites.Rewrite] = {}
    for target, found in by_target.items():
        for place in found.refused:
            own = None if place in chosen else _working_rewrite(attempts, [target], [place])
            if own:
                chosen[place] = _working_rewrite(attempts, tried, [place]) or own
    log.info("writing and verifying %s", os.fspath(path))
    with replacing(path) as draft:
        try:
            attempts.worker.call("write_rewritten", chosen, draft, timeout=attempts.settings.timeout)
        except WorkerError as error:
            raise OpcarveError(f"{path} was not written: {error}; check without --fix to see the gaps") from error
        finally:
            attempts.worker.close()
    groups: dict[tuple[str, str], list[int]] = {}
    for place, rewrite in sorted(chosen.items()):
        groups.setdefault((attempts.model.calls[place].op, str(rewrite)), []).append(place)
    return tuple(
        AppliedRewrite(op, rewrite, tuple(dict.fromkeys(attempts.model.calls[place].site for place in places)))
        for (op, rewrite), places in groups.items()
    )
