"""What Python does in place of a library from before opening checked the weights."""

import struct
import zlib
from pathlib import Path

_HEADER = struct.Struct("<24xQ32x")
"""The header of a weights file, of which only the checksum is read."""
_CHUNK_BYTES = 1 << 18


def weights_match_checksum(path: Path) -> bool:
    """Whether a weights file has the CRC-32 that its header states. An old library's own check is much slower."""
    with path.open("rb") as file:
        (stated,), checksum = _HEADER.unpack(file.read(_HEADER.size)), 0
        while chunk := file.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return bool(stated == checksum)
