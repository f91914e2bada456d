"""What `check` reports."""

from collections.abc import Mapping
from dataclasses import dataclass

from opcarve.records.tabular import Tabular
from opcarve.records.verdicts import Evidence, Gap, Site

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
    targets: Mapping[str, TargetResult]
    fixed: FixResult | None = None
