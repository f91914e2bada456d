"""Writes NAME.weights, as the runtime's weights.h reads it."""

import hashlib
import struct
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from opcarve.native.emit import identity
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.dtypes import bytes_of
from opcarve.native.memory.arena import aligned
from opcarve.native.memory.plan import WEIGHTS_HEADER_BYTES

FORMAT = 1
_MAGIC = b"OPCARVEW"
_HEADER = struct.Struct(f"<8sQQQ{identity.LENGTH}s")
"""The header's fields: the magic, the format, the file's size, the checksum and the build's identity."""


@dataclass(frozen=True)
class WeightsFile:
    """A WeightsFile describes a written file, whose header stays empty until `seal`."""

    path: Path
    offsets: dict[Buffer, int]
    """Where each buffer is stored. A state that is left to start as zeros has no offset."""
    size: int
    checksum: int
    """The CRC-32 of all that follows the header."""

    def seal(self, build_identity: str) -> None:
        """Write the header, with the identity that ties this file to the code that reads it."""
        with self.path.open("r+b") as file:
            file.write(_HEADER.pack(_MAGIC, FORMAT, self.size, self.checksum, build_identity.encode()))


def write_weights(path: Path, buffers: Iterable[Buffer]) -> WeightsFile:
    """Write the buffers' data. Only one packed tensor is in memory at a time.

    Two are stored once if they are equal, and will be after any training.
    """
    offsets: dict[Buffer, int] = {}
    offset_by_content: dict[object, int] = {}
    checksum = 0
    with path.open("wb") as file:
        file.write(bytes(WEIGHTS_HEADER_BYTES))
        for buffer in buffers:
            assert buffer.data is not None
            raw = bytes_of(buffer.data())
            content = buffer if buffer.role == "state" else (buffer.lineage, hashlib.sha256(raw.data).digest())
            if content not in offset_by_content:
                offset_by_content[content] = file.tell()
                padding = bytes(aligned(raw.size) - raw.size)
                for part in (raw.data, padding):
                    file.write(part)
                    checksum = zlib.crc32(part, checksum)
            offsets[buffer] = offset_by_content[content]
        return WeightsFile(path, offsets, file.tell(), checksum)
