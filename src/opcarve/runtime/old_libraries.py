"""What it takes to drive the libraries and WebAssembly modules of earlier releases, which `upgrade` cannot change."""

import struct
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .library import Functions

_STATUS_OK = 0
_STATUS_WEIGHTS_DAMAGED = 3
_WEIGHTS_HEADER = struct.Struct("<24xQ32x")
"""The 64-byte header of a weights file, of which only the checksum is read."""
_CHUNK_BYTES = 1 << 18


def opens_without_checking(functions: Functions) -> bool:
    """Return whether a library is too old to compare the weights with their checksum when it opens them."""
    return "open_unchecked" not in functions


def check_weights_for(functions: Functions, weights: Path) -> int:
    """Check the weights on behalf of such a library, and return a status of the C API.

    The library's own `verify_weights` is much slower than zlib. The first release lacks it, and stores no checksum.
    """
    if "verify_weights" not in functions:
        return _STATUS_OK
    with weights.open("rb") as file:
        (stored_checksum,) = _WEIGHTS_HEADER.unpack(file.read(_WEIGHTS_HEADER.size))
        checksum = 0
        while chunk := file.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return _STATUS_OK if checksum == stored_checksum else _STATUS_WEIGHTS_DAMAGED


def breaks_bundlers(manifest: Mapping[str, Any]) -> bool:
    """Return whether a WebAssembly build is of the first release, whose JavaScript bundlers refuse.

    Every later release lists stored answers among a build's files.
    """
    return "answers.npz" not in manifest["files"]


def lacks_generation_engine(task_settings: Mapping[str, Any]) -> bool:
    """Return whether a language model's task.json had format 1 or 2, whose defaults lack the engine's options."""
    return "num_beams" not in task_settings["defaults"]
