"""This module prints the result of `opcarve check` in the terminal."""

from collections.abc import Mapping, Sequence

from rich.padding import Padding

from opcarve.common.records.check import CheckResult, FixResult, TargetResult
from opcarve.common.records.verdicts import Gap, Site
from opcarve.render.formatting import counted
from opcarve.render.terminal import console, print_title, printable, table

_COLOURS = {True: "green", False: "red", None: "yellow"}
_DETAIL_INDENT = 4


def target_summary(result: TargetResult) -> str:
    """Return a target's verdict in a few words, such as `ok (executed)` or `2 gaps`."""
    if result.skipped:
        return f"skipped: {result.skipped}"
    if result.ok:
        return f"ok ({result.evidence})"
    if result.ok is None:
        return "unknown"
    gaps = counted(len(result.gaps), "gap")
    return f"{gaps} (declared)" if all(gap.evidence == "declared" for gap in result.gaps) else gaps


def gap_name(gap: Gap) -> str:
    """Return a gap's operator, followed by the function that the user wrote if that is known."""
    return f"{gap.op} ({gap.written})" if gap.written else gap.op


def _print_finding(heading: str, details: Sequence[str], sites: Sequence[Site]) -> None:
    out = console()
    out.print(f"  {printable(heading)}")
    for line in details:
        out.print(Padding.indent(printable(line), _DETAIL_INDENT))
    if sites:
        out.print(Padding.indent(table((site, site.module) for site in sites), _DETAIL_INDENT))


def _print_targets(targets: Mapping[str, TargetResult]) -> None:
    width = max(map(len, targets))
    for name, result in targets.items():
        console().print(printable(f"{name:{width}}  {target_summary(result)}"), style=f"bold {_COLOURS[result.ok]}")
        for gap in result.gaps:
            details = [f"{gap.stage}: {gap.reason}"]
            if gap.fix:
                details.append(f"fix: {gap.fix}")
            _print_finding(gap_name(gap), details, gap.sites)
        for remark in result.remarks:
            _print_finding(gap_name(remark), [f"note: {remark.reason}"], remark.sites)


def _print_fix(fixed: FixResult) -> None:
    print_title(f"\nwrote {fixed.path} with {counted(len(fixed.rewrites), 'rewrite')}, verified against eager")
    for rewrite in fixed.rewrites:
        _print_finding(rewrite.op, [rewrite.rewrite], rewrite.sites)
    print_title("\nnothing remains:" if fixed.ok else "\nwhat remains:")
    _print_targets(fixed.targets)


def print_check(result: CheckResult) -> None:
    """Print each target's verdict and gaps, and after `--fix` the rewrites and the gaps that remain."""
    _print_targets(result.targets)
    if result.fixed:
        _print_fix(result.fixed)
