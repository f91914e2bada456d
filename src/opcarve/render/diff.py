"""A diff in the terminal. Each kind of saved result registers its printer with `_print_changes`."""

from collections.abc import Sequence
from functools import singledispatch

from rich.console import Console

from opcarve.common.records.diff import Diff, KernelChange, ListDiff, MetricsDiff, SchemaChange, SnapshotDiff
from opcarve.render.metrics import figure, growth_line
from opcarve.render.terminal import console, printable

_CALLERS = {True: "breaks old callers", False: "old callers still work", None: "effect on old callers unknown"}


def _print_section(out: Console, title: str, items: Sequence[str], limit: int | None = None) -> None:
    if items:
        out.print(f"{title}: {len(items):,}", style="bold")
        out.print(printable("\n".join(f"  {item}" for item in items[:limit])), soft_wrap=True)
        if limit is not None and len(items) > limit:
            out.print(f"  and {len(items) - limit:,} more; --all lists them")


def _kernel_lines(changes: Sequence[KernelChange]) -> list[str]:
    width = max((len(change.op) for change in changes), default=0)
    return [f"{change.op:{width}}  {change.key}  {change.source or ''}".rstrip() for change in changes]


def _schema_lines(change: SchemaChange) -> str:
    verdict = "; ".join([_CALLERS[change.breaks_callers], *change.details])
    return f"{change.op}  {verdict}\n    - {change.before}\n    + {change.after}"


@singledispatch
def _print_changes(diff: Diff, out: Console) -> None:
    raise NotImplementedError(type(diff))


@_print_changes.register
def print_snapshot_changes(diff: SnapshotDiff, out: Console, limit: int | None = None) -> None:
    sections = {
        "Operators added": diff.added,
        "Operators removed": diff.removed,
        "Schemas changed": [_schema_lines(change) for change in diff.schemas_changed],
        "Kernels gained": _kernel_lines(diff.kernels_gained),
        "Kernels lost": _kernel_lines(diff.kernels_lost),
        "Kernels overridden": _kernel_lines(diff.kernels_overridden),
        "Kernels no longer overridden": _kernel_lines(diff.kernels_restored),
        "Backend fallbacks gained": diff.fallbacks_gained,
        "Backend fallbacks lost": diff.fallbacks_lost,
    }
    for title, items in sections.items():
        _print_section(out, title, items, limit)


@_print_changes.register
def _print_list_changes(diff: ListDiff, out: Console) -> None:
    _print_section(out, "Operators added", diff.added)
    _print_section(out, "Operators removed", diff.removed)
    changed = [
        "\n    ".join([each.op, *(f"- {item}" for item in each.lost), *(f"+ {item}" for item in each.gained)])
        for each in diff.changed
    ]
    _print_section(out, "Entries changed", changed)


@_print_changes.register
def _print_metrics_changes(diff: MetricsDiff, out: Console) -> None:
    counters = [
        f"{each.compiler}  {each.name}  {figure(each.before)} -> {figure(each.after)}" for each in diff.counters
    ]
    _print_section(out, "Counters changed", counters)
    _print_section(out, "Kernels changed", [growth_line(each) for each in diff.kernels])


def print_diff(diff: Diff) -> None:
    out = console()
    ending = ": no changes" if diff.same else ""
    out.print(printable(f"From {diff.before} to {diff.after}{ending}"), soft_wrap=True)
    _print_changes(diff, out)
