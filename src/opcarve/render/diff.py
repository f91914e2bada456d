"""This module prints the result of `opcarve diff`, for snapshots, operator lists and metrics."""

from collections.abc import Sequence

from opcarve.common.records.diff import (
    Diff,
    EntryChange,
    KernelChange,
    ListDiff,
    MetricsDiff,
    SchemaChange,
    SnapshotDiff,
)
from opcarve.render.formatting import counter_text
from opcarve.render.metrics import growth_line
from opcarve.render.terminal import print_indented, print_line, print_title

_EFFECT_ON_CALLERS = {
    True: "breaks old callers",
    False: "old callers still work",
    None: "effect on old callers unknown",
}


def _print_section(title: str, items: Sequence[str], limit: int | None = None) -> None:
    """Print a title with the number of items and the first `limit` of them, or nothing if there are none."""
    if not items:
        return
    print_title(f"{title}: {len(items):,}")
    print_indented(items[:limit])
    if limit is not None and len(items) > limit:
        print_line(f"  and {len(items) - limit:,} more; --all lists them")


def _kernel_lines(changes: Sequence[KernelChange]) -> list[str]:
    width = max((len(change.op) for change in changes), default=0)
    return [f"{change.op:{width}}  {change.key}  {change.source or ''}".rstrip() for change in changes]


def _schema_text(change: SchemaChange) -> str:
    effect = "; ".join([_EFFECT_ON_CALLERS[change.breaks_callers], *change.details])
    return f"{change.op}  {effect}\n    - {change.before}\n    + {change.after}"


def _entry_text(change: EntryChange) -> str:
    lost = [f"- {item}" for item in change.lost]
    gained = [f"+ {item}" for item in change.gained]
    return "\n    ".join([change.op, *lost, *gained])


def print_snapshot_changes(diff: SnapshotDiff, limit: int | None = None) -> None:
    """Print what changed in the dispatcher, with at most `limit` items for each kind of change."""
    sections = {
        "Operators added": diff.added,
        "Operators removed": diff.removed,
        "Schemas changed": [_schema_text(change) for change in diff.schemas_changed],
        "Kernels gained": _kernel_lines(diff.kernels_gained),
        "Kernels lost": _kernel_lines(diff.kernels_lost),
        "Kernels overridden": _kernel_lines(diff.kernels_overridden),
        "Kernels no longer overridden": _kernel_lines(diff.kernels_restored),
        "Backend fallbacks gained": diff.fallbacks_gained,
        "Backend fallbacks lost": diff.fallbacks_lost,
    }
    for title, items in sections.items():
        _print_section(title, items, limit)


def _print_list_changes(diff: ListDiff) -> None:
    _print_section("Operators added", diff.added)
    _print_section("Operators removed", diff.removed)
    _print_section("Entries changed", [_entry_text(change) for change in diff.changed])


def _print_metrics_changes(diff: MetricsDiff) -> None:
    counters = [
        f"{change.compiler}  {change.name}  {counter_text(change.before)} -> {counter_text(change.after)}"
        for change in diff.counters
    ]
    _print_section("Counters changed", counters)
    _print_section("Kernels changed", [growth_line(growth) for growth in diff.kernels])


def print_diff(diff: Diff) -> None:
    """Print the names of the two files, and then what changed between them."""
    ending = ": no changes" if diff.same else ""
    print_line(f"From {diff.before} to {diff.after}{ending}")
    match diff:
        case SnapshotDiff():
            print_snapshot_changes(diff)
        case ListDiff():
            _print_list_changes(diff)
        case MetricsDiff():
            _print_metrics_changes(diff)
        case _:
            raise NotImplementedError(type(diff))
