"""A census in the terminal."""

from collections.abc import Mapping
from typing import NamedTuple

from rich.console import Console

from opcarve.common.records.census import Census, Coverage
from opcarve.render.diff import print_snapshot_changes
from opcarve.render.terminal import console, printable, table

BAR_WIDTH = 30


class Folding(NamedTuple):
    kernels: int
    schemas: int
    changes: int | None = 20
    """How many lines each kind of change may take."""


def folded(counts: Mapping[str, int], at_most: int) -> list[tuple[str, int]]:
    """The counts above `at_most`, then the sum of the others."""
    rest = sum(count for count in counts.values() if count <= at_most)
    return [(name, count) for name, count in counts.items() if count > at_most] + ([("The Rest", rest)] if rest else [])


def _print_bars(out: Console, title: str, counts: Mapping[str, int], at_most: int) -> None:
    if rows := folded(counts, at_most):
        longest, block = max(count for _, count in rows), "#" if out.options.ascii_only else "█"
        out.print(f"\n{title}", style="bold")
        cells = ((name, f"{count:,}", block * max(1, round(BAR_WIDTH * count / longest))) for name, count in rows)
        out.print(table(cells, right=[1]))


def _print_coverage(out: Console, coverage: Coverage, missing: bool) -> None:
    out.print(
        f"\n{coverage.key}: {coverage.kernel:,} schemas have a kernel, {coverage.composite:,} a composite, "
        f"{coverage.fallback:,} a fallback; {len(coverage.missing):,} are missing",
        style="bold",
    )
    out.print("A composite runs only if the operators that it calls do.")
    if missing and coverage.missing:
        out.print("\n".join(f"  {name}" for name in coverage.missing))


def print_census(census: Census, folding: Folding, missing: bool = False) -> None:
    out = console()
    loaded = census.libraries + census.imports
    versions = ", ".join(f"{name} {version}" for name, version in census.versions.items())
    out.print(printable(versions + (f"; with {', '.join(loaded)}" if loaded else "")))
    out.print(
        f"{census.schemas:,} schemas ({census.python_schemas:,} from Python), {census.implementations:,} kernels "
        f"({census.python_implementations:,} from Python) on {len(census.by_dispatch_key)} keys",
        style="bold",
    )
    apart = f"{census.inactive_implementations:,} overridden kernels, {len(census.backend_fallbacks)} backend fallbacks"
    out.print(f"Counted apart: {apart}")
    if census.without_schema:
        out.print(printable(f"Kernels with no schema: {', '.join(census.without_schema)}"))
    if census.coverage:
        _print_coverage(out, census.coverage, missing)
    else:
        _print_bars(out, "Kernels by dispatch key", census.by_dispatch_key, folding.kernels)
        _print_bars(out, "Schemas by namespace", census.by_namespace, folding.schemas)
        _print_bars(out, "Kernels from Python by dispatch key", census.python_by_dispatch_key, folding.kernels)
        _print_bars(out, "Schemas from Python by namespace", census.python_by_namespace, folding.schemas)
    if census.changes:
        ending = ": nothing" if census.changes.same else ""
        out.print(printable(f"\nChanged by {census.changes.after}{ending}"), style="bold")
        print_snapshot_changes(census.changes, out, folding.changes)
