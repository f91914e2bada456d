"""Lays out and writes NAME.weights, as the runtime's weights.h reads it."""

import hashlib
import struct
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from opcarve.native.emit import identity
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.dtypes import bytes_of
from opcarve.native.memory.arena import aligned, byte_count
from opcarve.native.memory.plan import WEIGHTS_HEADER_BYTES

FORMAT = 1
_MAGIC = b"OPCARVEW"
_HEADER = struct.Struct(f"<8sQQQ{identity.LENGTH}s")
"""The header's fields: the magic, the format, the file's size, the checksum and the build's identity."""


@dataclass(frozen=True)
class WeightsLayout:
    """A WeightsLayout says where each buffer lies in the file. It is known before any weight has been rounded."""

    offsets: dict[Buffer, int]
    """Where each buffer is stored. A state that is left to start as zeros has no offset."""
    size: int


def _bytes_in(buffer: Buffer) -> memoryview:
    assert buffer.data is not None
    return bytes_of(buffer.data()).data


def lay_out_weights(buffers: Sequence[Buffer]) -> WeightsLayout:
    """Give each buffer its place. Two share one if they are equal, and will be after any training."""
    alike = Counter((buffer.lineage, byte_count(buffer)) for buffer in buffers)
    offsets: dict[Buffer, int] = {}
    offset_by_content: dict[object, int] = {}
    size = WEIGHTS_HEADER_BYTES
    for buffer in buffers:
        content: object = buffer
        if buffer.role != "state" and alike[buffer.lineage, byte_count(buffer)] > 1:
            content = buffer.lineage, hashlib.sha256(_bytes_in(buffer)).digest()
        if content not in offset_by_content:
            offset_by_content[content] = size
            size += aligned(byte_count(buffer))
        offsets[buffer] = offset_by_content[content]
    return WeightsLayout(offsets, size)


def write_weights(path: Path, layout: WeightsLayout, build_identity: str) -> None:
    """Write the file, with the identity of the code that reads it. Only one packed tensor is in memory at a time."""
    checksum = 0
    with path.open("wb") as file:
        file.write(bytes(WEIGHTS_HEADER_BYTES))
        for buffer, offset in layout.offsets.items():
            if offset == file.tell():  # Otherwise an equal one has been written.
                raw = _bytes_in(buffer)
                for part in (raw, bytes(aligned(len(raw)) - len(raw))):
                    file.write(part)
                    checksum = zlib.crc32(part, checksum)
        assert file.tell() == layout.size
        file.seek(0)
        file.write(_HEADER.pack(_MAGIC, FORMAT, layout.size, checksum, build_identity.encode()))


def checksum_of(path: Path) -> int:
    """Return the CRC-32 of all that follows a written file's header, as that states it."""
    with path.open("rb") as file:
        _, _, _, checksum, _ = _HEADER.unpack(file.read(_HEADER.size))
    return int(checksum)
