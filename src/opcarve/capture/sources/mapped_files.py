"""This module maps the weights of a `.pt2` file, and notices a file that changes while its weights are in use."""

import struct
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from opcarve.errors import InputError

MIN_MAPPED_MEMBER_BYTES = 1 << 18
MIN_MAPPED_ARCHIVE_BYTES = 1 << 28
"""A smaller file is loaded into memory, even where it may be mapped."""
_LOCAL_HEADER = struct.Struct("<26xHH")
"""The header before a zip member's name and extra field ends with the lengths of those two."""
_ALIGNMENT = 8


def _version(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def while_unchanged(path: Path, open_stored: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """Return `open_stored`, made to refuse once the file has changed. A build would mix two trainings' weights."""
    version = _version(path)

    def open_checked() -> torch.Tensor:
        if _version(path) != version:
            raise InputError(f"{path} was changed or removed during the build; build again once it is complete")
        return open_stored()

    return open_checked


def _map(path: Path, offset: int, count: int) -> torch.Tensor:
    return torch.from_numpy(np.memmap(path, mode="c", offset=offset, shape=count))


def mappable_members(path: Path) -> dict[str, tuple[int, Callable[[], torch.Tensor]]]:
    """Return the large, uncompressed members by their paths under the top folder: their sizes, and what maps them."""
    if path.stat().st_size < MIN_MAPPED_ARCHIVE_BYTES:
        return {}
    members = {}
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        for member in archive.infolist():
            if member.compress_type == zipfile.ZIP_STORED and member.file_size >= MIN_MAPPED_MEMBER_BYTES:
                file.seek(member.header_offset)
                lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
                offset = file.tell() + sum(lengths)
                if offset % _ALIGNMENT == 0:  # torch aligns its members, and another archiver may not.
                    open_bytes = while_unchanged(path, partial(_map, path.absolute(), offset, member.file_size))
                    members[member.filename.partition("/")[2]] = member.file_size, open_bytes
    return members
