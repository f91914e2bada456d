"""checksums.sha256: the SHA-256 of every other file of a build, as `sha256sum -c` reads it."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from opcarve.errors import InputError

FILE = "checksums.sha256"
FORMAT = 1
MAX_BYTES = 1 << 20

_HEADING = "# opcarve checksums, format "
_LINE = re.compile(r"([0-9a-f]{64})  ((?:\w+/)?\w[\w.]*)")
"""No name can lead out of the folder."""


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_checksums(folder: Path, names: Iterable[str]) -> None:
    lines = [f"{_HEADING}{FORMAT}", *(f"{_sha256(folder / name)}  {name}" for name in names if name != FILE)]
    (folder / FILE).write_text("\n".join(lines) + "\n", encoding="utf-8")


def read_checksums(folder: Path) -> dict[str, str] | None:
    """By file name, or None if the list itself is damaged."""
    with (folder / FILE).open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(MAX_BYTES + 1)
    heading, *lines = [line.rstrip() for line in text.split("\n") if line.strip()] or [""]
    if not (version := re.fullmatch(rf"{_HEADING}([0-9]{{1,9}})", heading)):
        return None
    if int(version[1]) != FORMAT:
        raise InputError(f"{folder / FILE} has format {version[1]}, which this release does not read; upgrade opcarve")
    matches = [match for line in lines if (match := _LINE.fullmatch(line))]
    return {match[2]: match[1] for match in matches} if len(text) <= MAX_BYTES and len(matches) == len(lines) else None


def file_problems(folder: Path, checksums: Mapping[str, str | None]) -> Iterator[str]:
    """A file without a checksum need only be there."""
    for name, checksum in checksums.items():
        try:
            if not (folder / name).is_file():
                yield f"{name} is missing"
            elif checksum is not None and _sha256(folder / name) != checksum:
                yield f"{name} has changed since it was built"
        except OSError as error:
            yield f"{name} cannot be read ({error.strerror})"
