"""checksums.sha256: the SHA-256 of every other file of a build, in the form that `sha256sum -c` reads."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from .upgrade import check_format

FILE = "checksums.sha256"
FORMAT = 1
MAX_BYTES = 1 << 20

_HEADING_START = "# opcarve checksums, format "
_HEADING = re.compile(_HEADING_START + r"(?P<format>[0-9]{1,9})")
_LINE = re.compile(r"(?P<checksum>[0-9a-f]{64})  (?P<name>(?:\w+/)?\w[\w.]*)")
"""A name that this matches cannot lead out of the build's folder."""


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_checksums(folder: Path, names: Iterable[str]) -> None:
    """Write the checksums of the named files of a build."""
    lines = [f"{_HEADING_START}{FORMAT}"]
    lines += [f"{_sha256(folder / name)}  {name}" for name in names if name != FILE]
    (folder / FILE).write_text("\n".join(lines) + "\n", encoding="utf-8")


def read_checksums(folder: Path) -> dict[str, str] | None:
    """Return the checksums by file name, or None if the list itself is damaged."""
    with (folder / FILE).open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(MAX_BYTES + 1)
    lines = [line.rstrip() for line in text.split("\n") if line.strip()]
    heading = _HEADING.fullmatch(lines[0]) if lines else None
    if heading is None:
        return None
    check_format(folder / FILE, int(heading["format"]), FORMAT)
    if len(text) > MAX_BYTES:
        return None
    checksums = {}
    for line in lines[1:]:
        match = _LINE.fullmatch(line)
        if match is None:
            return None
        checksums[match["name"]] = match["checksum"]
    return checksums


def file_problems(folder: Path, checksums: Mapping[str, str | None]) -> Iterator[str]:
    """Describe each file that is missing, changed or unreadable. A file whose checksum is None need only exist."""
    for name, checksum in checksums.items():
        try:
            if not (folder / name).is_file():
                yield f"{name} is missing"
            elif checksum is not None and _sha256(folder / name) != checksum:
                yield f"{name} has changed since it was built"
        except OSError as error:
            yield f"{name} cannot be read ({error.strerror})"
