"""What `check` reports."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import get_args

from opcarve.common.records.tabular import Tabular
from opcarve.common.records.verdicts import Evidence, Gap, Site

WHOLE_MODEL = "(whole model)"
"""The `op` of a gap that no single call shows."""


@dataclass(frozen=True)
class TargetResult:
    ok: bool | None
    """None when the target was skipped, or when nothing is known to fail but something got no verdict."""
    evidence: Evidence | None
    """What stands behind the calls that are not among the gaps."""
    gaps: tuple[Gap, ...] = ()
    remarks: tuple[Gap, ...] = ()
    """Calls that the target takes, but with something to know, such as a fallback."""
    skipped: str | None = None
    """Why it was skipped."""


def merge_entry_results(results: Mapping[str, TargetResult]) -> TargetResult:
    """One target's results for the entries of a model, as one: the worst verdict, on the weakest evidence."""
    verdicts, evidence = [each.ok for each in results.values()], {each.evidence for each in results.values()}
    # A gap of one call is found by its lines, and one of a whole graph needs the entry's name.
    gaps = [
        gap if gap.sites else replace(gap, reason=f"in the entry {name}: {gap.reason}")
        for name, result in results.items()
        for gap in result.gaps
    ]
    return TargetResult(
        ok=next((each for each in (False, None) if each in verdicts), True),
        evidence=next(each for each in (None, *get_args(Evidence)) if each in evidence),
        gaps=tuple(dict.fromkeys(gaps)),
        remarks=tuple(dict.fromkeys(gap for result in results.values() for gap in result.remarks)),
    )


@dataclass(frozen=True)
class AppliedRewrite:
    op: str
    rewrite: str
    sites: tuple[Site, ...]


@dataclass(frozen=True)
class FixResult:
    ok: bool
    path: str
    rewrites: tuple[AppliedRewrite, ...]
    targets: Mapping[str, TargetResult]
    """A check of the written program: its gaps are what remains."""


@dataclass(frozen=True)
class CheckResult(Tabular):
    ok: bool
    """Every target that was not skipped takes the model."""
    model: str
    calls: int
    """The model's number of calls. It is that of the operators for a runtime's own file, and 0 if export failed."""
    targets: Mapping[str, TargetResult]
    """By name, as it was typed."""
    fixed: FixResult | None = None
    """None without `--fix`."""
