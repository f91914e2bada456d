"""This module prints the result of `opcarve census`: totals, then bar charts or the coverage of one key."""

from collections.abc import Mapping
from typing import NamedTuple

from opcarve.common.records.census import Census, Coverage
from opcarve.render.diff import print_snapshot_changes
from opcarve.render.terminal import console, print_indented, print_line, print_title, printable, table

_BAR_WIDTH = 30


class Folding(NamedTuple):
    """A folding says how much detail a printed census leaves out."""

    kernels: int
    """Dispatch keys with at most this many kernels share one bar."""
    schemas: int
    """Namespaces with at most this many schemas share one bar."""
    changes: int | None = 20
    """Each kind of change takes at most this many lines, or any number if it is None."""


def folded(counts: Mapping[str, int], at_most: int) -> list[tuple[str, int]]:
    """Return the counts above `at_most`, followed by the sum of the others."""
    rows = [(name, count) for name, count in counts.items() if count > at_most]
    if rest := sum(count for count in counts.values() if count <= at_most):
        rows.append(("The Rest", rest))
    return rows


def _print_bars(title: str, counts: Mapping[str, int], at_most: int) -> None:
    rows = folded(counts, at_most)
    if not rows:
        return
    largest = max(count for _, count in rows)
    block = "#" if console().options.ascii_only else "█"
    cells = [(name, f"{count:,}", block * max(1, round(_BAR_WIDTH * count / largest))) for name, count in rows]
    print_title(f"\n{title}")
    console().print(table(cells, right=[1]))


def _print_totals(census: Census) -> None:
    out = console()
    versions = ", ".join(f"{name} {version}" for name, version in census.versions.items())
    if extensions := census.libraries + census.imports:
        versions += f"; with {', '.join(extensions)}"
    out.print(printable(versions))
    out.print(
        f"{census.schemas:,} schemas ({census.python_schemas:,} from Python), {census.implementations:,} kernels "
        f"({census.python_implementations:,} from Python) on {len(census.by_dispatch_key)} keys",
        style="bold",
    )
    out.print(
        f"Counted apart: {census.inactive_implementations:,} overridden kernels, "
        f"{len(census.backend_fallbacks)} backend fallbacks"
    )
    if census.without_schema:
        out.print(printable(f"Kernels with no schema: {', '.join(census.without_schema)}"))


def _print_coverage(coverage: Coverage, list_missing: bool) -> None:
    console().print(
        f"\n{coverage.key}: {coverage.kernel:,} schemas have a kernel, {coverage.composite:,} a composite, "
        f"{coverage.fallback:,} a fallback; {len(coverage.missing):,} are missing",
        style="bold",
    )
    print_line("A composite runs only if the operators that it calls do.")
    if list_missing and coverage.missing:
        print_indented(coverage.missing)


def print_census(census: Census, folding: Folding, missing: bool = False) -> None:
    """Print a census. With `missing`, also list the operators that the chosen dispatch key cannot run."""
    _print_totals(census)
    if census.coverage:
        _print_coverage(census.coverage, missing)
    else:
        _print_bars("Kernels by dispatch key", census.by_dispatch_key, folding.kernels)
        _print_bars("Schemas by namespace", census.by_namespace, folding.schemas)
        _print_bars("Kernels from Python by dispatch key", census.python_by_dispatch_key, folding.kernels)
        _print_bars("Schemas from Python by namespace", census.python_by_namespace, folding.schemas)
    if census.changes:
        ending = ": nothing" if census.changes.same else ""
        print_title(f"\nChanged by {census.changes.after}{ending}")
        print_snapshot_changes(census.changes, folding.changes)
