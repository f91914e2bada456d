"""This module prints the result of `opcarve check` as the workflow commands that GitHub shows as annotations."""

import os
from collections.abc import Iterator
from pathlib import Path

from opcarve.common.records.check import CheckResult
from opcarve.common.records.verdicts import Gap, Site
from opcarve.render.check import gap_name, target_summary
from opcarve.render.terminal import console, printable

# The percent sign comes first, since escaping the others adds more of them.
_SPECIAL_IN_MESSAGE = "%\r\n"
_SPECIAL_IN_PROPERTY = "%\r\n:,"


def _escaped(text: str, special: str) -> str:
    for character in special:
        text = text.replace(character, f"%{ord(character):02X}")
    return printable(text)


def _path_in_checkout(file: str) -> Path:
    """Return the path relative to the checkout if it lies there, since GitHub places an annotation by no other."""
    path = Path(file)
    checkout = Path(os.environ.get("GITHUB_WORKSPACE") or ".").resolve()
    return path.relative_to(checkout) if path.is_relative_to(checkout) else path


def _annotation(severity: str, title: str, message: str, site: Site | None = None) -> str:
    properties = {"file": str(_path_in_checkout(site.file)), "line": str(site.line)} if site and site.file else {}
    properties["title"] = title
    listed = ",".join(f"{key}={_escaped(text, _SPECIAL_IN_PROPERTY)}" for key, text in properties.items())
    return f"::{severity} {listed}::{_escaped(message, _SPECIAL_IN_MESSAGE)}"


def _gap_annotations(severity: str, target_name: str, gap: Gap, explanation: str) -> Iterator[str]:
    """Yield an annotation for each call of the gap, or a single one if it belongs to the whole model."""
    fix = f"\nfix: {gap.fix}" if gap.fix else ""
    for site in gap.sites or (None,):
        module = f" in {site.module}" if site and site.module else ""
        yield _annotation(severity, f"{target_name}: {gap.op}", f"{gap_name(gap)}{module}: {explanation}{fix}", site)


def annotations(result: CheckResult) -> Iterator[str]:
    """Yield an error for each gap and a notice for each remark. After `--fix`, they describe the fixed program."""
    for name, target in (result.fixed or result).targets.items():
        if not target.gaps:
            yield _annotation("warning" if target.skipped else "notice", name, target_summary(target))
        for gap in target.gaps:
            yield from _gap_annotations("error", name, gap, f"{gap.stage}: {gap.reason}")
        for remark in target.remarks:
            yield from _gap_annotations("notice", name, remark, remark.reason)


def print_annotations(result: CheckResult) -> None:
    """Print each annotation on one line, however narrow the terminal is."""
    console().file.writelines(f"{line}\n" for line in annotations(result))
