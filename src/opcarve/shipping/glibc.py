"""Finds which version of glibc a shared library needs."""

import re
from pathlib import Path

from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection

_MANYLINUX2014_GLIBC = (2, 17)
"""The oldest version that a wheel's tag is given."""


def oldest_glibc(library: Path) -> tuple[int, int]:
    """Return the oldest glibc that a library runs on, which is the newest version that any of its symbols needs."""
    versions = [_MANYLINUX2014_GLIBC]
    for name in _needed_symbol_versions(library):
        if match := re.match(r"GLIBC_(\d+)\.(\d+)", name):
            versions.append((int(match[1]), int(match[2])))
    return max(versions)


def _needed_symbol_versions(library: Path) -> list[str]:
    names: list[str] = []
    with library.open("rb") as file:
        for section in ELFFile(file).iter_sections():
            if isinstance(section, GNUVerNeedSection):
                for _dependency, versions in section.iter_versions():
                    names += [version.name for version in versions]
    return names
