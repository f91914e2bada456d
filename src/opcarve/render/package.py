"""This module prints the result of `opcarve package`."""

from opcarve.common.records.package import PackageResult
from opcarve.render.terminal import print_summary


def print_package(result: PackageResult) -> None:
    """Print where the package is, what it depends on, and how a program loads it."""
    if result.kind == "wheel":
        usage = f"import {result.module}; {result.module}.load()"
    else:
        usage = f'import {{ load }} from "{result.module}"'
    fields = [("needs", ", ".join(result.requires) or "nothing"), ("use", usage)]
    fields += [("note", note) for note in result.notes]
    print_summary(f"wrote {result.path}", fields)
