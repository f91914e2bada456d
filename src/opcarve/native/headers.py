"""Finds the C that ships as it was written: the runtime in `csrc/`, and the headers of the drivers and formats."""

import re
from functools import cache
from pathlib import Path


@cache
def paths() -> dict[str, Path]:
    """Return every header by its file name. A build has them in one folder, so they include one another by name."""
    return {path.name: path for path in sorted(Path(__file__).parent.rglob("*.h"))}


def source(name: str) -> str:
    """Return a header's text."""
    return paths()[name].read_text(encoding="utf-8")


@cache
def constants(name: str) -> dict[str, int]:
    """Return a header's `enum { OC_NAME = 12 }` members, so that a size which C and Python share is stated once."""
    return {constant: int(value) for constant, value in re.findall(r"\b(OC_\w+) = (\d+)\s*[,}]", source(name))}
