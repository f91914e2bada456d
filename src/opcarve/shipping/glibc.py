"""Which glibc a library needs."""

import re
from pathlib import Path

from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection

_OLDEST_IN_A_TAG = (2, 17)


def oldest_glibc(library: Path) -> tuple[int, int]:
    """The oldest that it runs on, which is the newest version that any of its symbols needs."""
    with library.open("rb") as stream:
        sections = [section for section in ELFFile(stream).iter_sections() if isinstance(section, GNUVerNeedSection)]
        names = [aux.name for section in sections for _, needed in section.iter_versions() for aux in needed]
    matches = (re.match(r"GLIBC_(\d+)\.(\d+)", name) for name in names)
    return max([_OLDEST_IN_A_TAG, *((int(match[1]), int(match[2])) for match in matches if match)])
