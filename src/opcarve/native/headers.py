"""The C that ships as written: the runtime and SIMD in `csrc`, and the drivers' and formats' own headers."""

import re
from functools import cache
from pathlib import Path


@cache
def paths() -> dict[str, Path]:
    """By file name. In a build they all lie in one folder, so they include one another by that name alone."""
    return {path.name: path for path in sorted(Path(__file__).parent.rglob("*.h"))}


def source(name: str) -> str:
    return paths()[name].read_text(encoding="utf-8")


@cache
def constants(name: str) -> dict[str, int]:
    """A header's `enum { OC_NAME = 12 }` members, so that a size which C and Python both need is stated once."""
    return {constant: int(value) for constant, value in re.findall(r"\b(OC_\w+) = (\d+)\s*[,}]", source(name))}
