"""A check, for a terminal and as GitHub's workflow annotations."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rich.padding import Padding

from opcarve.common.records.check import CheckResult, TargetResult
from opcarve.common.records.verdicts import Gap, Site
from opcarve.render.terminal import console, printable, table


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number:,} {noun}s"


def summary(result: TargetResult) -> str:
    if result.skipped:
        return f"skipped: {result.skipped}"
    if result.ok:
        return f"ok ({result.evidence})"
    if result.ok is None:
        return "unknown"
    declared = all(gap.evidence == "declared" for gap in result.gaps)
    return counted(len(result.gaps), "gap") + (" (declared)" if declared else "")


def _print_entry(heading: str, details: Sequence[str], sites: Sequence[Site]) -> None:
    out = console()
    out.print(f"  {printable(heading)}")
    for line in details:
        out.print(Padding(printable(line), (0, 0, 0, 4), expand=False))
    if sites:
        out.print(Padding(table((site, site.module) for site in sites), (0, 0, 0, 4), expand=False))


def _name(gap: Gap) -> str:
    return f"{gap.op} ({gap.written})" if gap.written else gap.op


def _print_targets(targets: Mapping[str, TargetResult]) -> None:
    width = max(map(len, targets))
    for name, result in targets.items():
        style = {True: "green", False: "red", None: "yellow"}[result.ok]
        console().print(printable(f"{name:{width}}  {summary(result)}"), style=f"bold {style}")
        for gap in result.gaps:
            _print_entry(
                _name(gap), [f"{gap.stage}: {gap.reason}", *([f"fix: {gap.fix}"] if gap.fix else [])], gap.sites
            )
        for remark in result.remarks:
            _print_entry(_name(remark), [f"note: {remark.reason}"], remark.sites)


def print_check(result: CheckResult) -> None:
    _print_targets(result.targets)
    if fixed := result.fixed:
        rewrites = counted(len(fixed.rewrites), "rewrite")
        console().print(printable(f"\nwrote {fixed.path} with {rewrites}, verified against eager"), style="bold")
        for rewrite in fixed.rewrites:
            _print_entry(rewrite.op, [rewrite.rewrite], rewrite.sites)
        console().print("\nwhat remains:" if not fixed.ok else "\nnothing remains:", style="bold")
        _print_targets(fixed.targets)


def _escaped(text: str, *, in_property: bool = False) -> str:
    for character in "%\r\n:," if in_property else "%\r\n":
        text = text.replace(character, f"%{ord(character):02X}")
    return printable(text)


def _annotation(level: str, title: str, message: str, site: Site | None = None) -> str:
    properties = {}
    if site and site.file:
        # GitHub places an annotation only by a path relative to the checkout.
        path, checkout = Path(site.file), Path(os.environ.get("GITHUB_WORKSPACE") or ".").resolve()
        properties = {"file": str(path.relative_to(checkout) if path.is_relative_to(checkout) else path)}
        properties["line"] = str(site.line)
    listed = ",".join(
        f"{key}={_escaped(text, in_property=True)}" for key, text in {**properties, "title": title}.items()
    )
    return f"::{level} {listed}::{_escaped(message)}"


def annotations(result: CheckResult) -> Iterator[str]:
    for name, target in (result.fixed or result).targets.items():
        if not target.gaps:
            yield _annotation("warning" if target.skipped else "notice", name, summary(target))
        for level, gaps in (("error", target.gaps), ("notice", target.remarks)):
            for gap in gaps:
                for site in gap.sites or (None,):
                    where = f" in {site.module}" if site and site.module else ""
                    what = f"{gap.stage}: {gap.reason}" if level == "error" else gap.reason
                    fix = f"\nfix: {gap.fix}" if gap.fix else ""
                    yield _annotation(level, f"{name}: {gap.op}", f"{_name(gap)}{where}: {what}{fix}", site)


def print_annotations(result: CheckResult) -> None:
    console().file.writelines(f"{line}\n" for line in annotations(result))
