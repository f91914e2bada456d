"""The results of `check`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import get_args

from opcarve.common.records.tabular import Tabular
from opcarve.common.records.verdicts import Evidence, Gap, Site

WHOLE_MODEL = "(whole model)"
"""The `op` of a gap that cannot be traced to any one call."""
_WORST_VERDICT_FIRST = (False, None, True)
_WEAKEST_EVIDENCE_FIRST = (None, *get_args(Evidence))


@dataclass(frozen=True)
class TargetResult:
    """Whether one target takes the model, and what stands in the way."""

    ok: bool | None
    """Whether it does. None if the target was skipped, or if nothing is known to fail but some call got no verdict."""
    evidence: Evidence | None
    """The evidence for the calls that are not among the gaps."""
    gaps: tuple[Gap, ...] = ()
    """The calls that the target does not take."""
    remarks: tuple[Gap, ...] = ()
    """The calls that the target takes with a caveat, such as a fallback."""
    skipped: str | None = None
    """Why the target was skipped, or None."""


def merge_entry_results(results: Mapping[str, TargetResult]) -> TargetResult:
    """Merge one target's results for the entries of a model into the worst verdict, on the weakest evidence."""
    gaps = []
    for entry, result in results.items():
        for gap in result.gaps:
            # A gap of one call is found by its lines, but one of a whole graph needs the entry's name.
            gaps.append(gap if gap.sites else replace(gap, reason=f"in the entry {entry}: {gap.reason}"))
    remarks = [remark for result in results.values() for remark in result.remarks]
    return TargetResult(
        ok=min((result.ok for result in results.values()), key=_WORST_VERDICT_FIRST.index),
        evidence=min((result.evidence for result in results.values()), key=_WEAKEST_EVIDENCE_FIRST.index),
        gaps=tuple(dict.fromkeys(gaps)),
        remarks=tuple(dict.fromkeys(remarks)),
    )


@dataclass(frozen=True)
class AppliedRewrite:
    """A rewrite that `--fix` applied to the calls of one operator."""

    op: str
    rewrite: str
    sites: tuple[Site, ...]


@dataclass(frozen=True)
class FixResult:
    """The program that `--fix` wrote."""

    ok: bool
    path: str
    rewrites: tuple[AppliedRewrite, ...]
    targets: Mapping[str, TargetResult]
    """A check of the written program, whose gaps are those that remain."""


@dataclass(frozen=True)
class CheckResult(Tabular):
    """The result of checking a model against one or more targets."""

    ok: bool
    """Whether every target that was not skipped takes the model."""
    model: str
    calls: int
    """The number of calls in the model. For a runtime's own file it is the number of operators, and it is 0 if export
    failed."""
    targets: Mapping[str, TargetResult]
    """The result for each target, by its name as it was typed."""
    fixed: FixResult | None = None
    """What `--fix` did, or None without it."""
