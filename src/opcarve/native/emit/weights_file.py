"""Writes NAME.weights, as the runtime's weights.h reads it."""

import hashlib
import struct
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from opcarve.native.ir.buffers import Buffer
from opcarve.native.memory.arena import aligned
from opcarve.native.memory.plan import WEIGHTS_HEADER_BYTES

FORMAT = 1
_MAGIC = b"OPCARVEW"
_IDENTITY_LENGTH = 32
_HEADER = struct.Struct(f"<8sQQQ{_IDENTITY_LENGTH}s")
"""The header's fields: the magic, the format, the file's size, the checksum and the build's identity."""


@dataclass(frozen=True)
class WeightsFile:
    """A WeightsFile describes a written file, whose header stays empty until `seal`."""

    path: Path
    offsets: dict[Buffer, int]
    """Where each buffer is stored. A state that starts as zeros is not stored, and has no offset."""
    size: int
    digest: bytes
    checksum: int
    """The CRC-32 of all that follows the header."""

    def seal(self, code: str, interface_digest: str) -> str:
        """Write the header, and return the identity that ties this file to the code that reads it."""
        of_contents = hashlib.sha256(self.digest + code.encode()).hexdigest()
        identity = of_contents[: _IDENTITY_LENGTH - len(interface_digest)] + interface_digest
        with self.path.open("r+b") as file:
            file.write(_HEADER.pack(_MAGIC, FORMAT, self.size, self.checksum, identity.encode()))
        return identity


def _contiguous_bytes(tensor: torch.Tensor) -> np.ndarray:
    copy = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.resolve_conj().resolve_neg())
    return copy.view(-1).view(torch.uint8).numpy()


def write_weights(path: Path, buffers: Iterable[Buffer]) -> WeightsFile:
    """Write the buffers' data. Only one packed tensor is in memory at a time, and equal ones are stored once."""
    offsets: dict[Buffer, int] = {}
    offset_by_digest: dict[bytes, int] = {}
    checksum = 0
    with path.open("wb") as file:
        file.write(bytes(WEIGHTS_HEADER_BYTES))
        for buffer in buffers:
            assert buffer.data is not None
            raw = _contiguous_bytes(buffer.data())
            if buffer.role == "state" and not raw.any():
                continue
            digest = hashlib.sha256(raw.data).digest()
            if digest not in offset_by_digest:
                offset_by_digest[digest] = file.tell()
                padding = bytes(aligned(raw.size) - raw.size)
                for part in (raw.data, padding):
                    file.write(part)
                    checksum = zlib.crc32(part, checksum)
            offsets[buffer] = offset_by_digest[digest]
        return WeightsFile(path, offsets, file.tell(), hashlib.sha256(b"".join(offset_by_digest)).digest(), checksum)
