"""The weights file, as csrc/weights.h reads it."""

import hashlib
import struct
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from opcarve.native.arithmetic import Arithmetic, is_narrowed
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.program import Computation, Program
from opcarve.native.ir.steps import WeightedStep
from opcarve.native.ir.weights import Weights
from opcarve.native.memory.arena import aligned, byte_count

FORMAT = 1
_HEADER = struct.Struct("<8sQQQ32s")


@dataclass(frozen=True)
class WeightsFile:
    path: Path
    offsets: dict[Buffer, int]
    """A state that starts as zeros is not stored, and has none."""
    size: int
    digest: bytes
    checksum: int
    """The CRC-32 of all that follows the header."""

    def seal(self, code: str, interface: str) -> str:
        """Write the header, and return the identity that ties this file to the code that reads it."""
        identity = hashlib.sha256(self.digest + code.encode()).hexdigest()[: 32 - len(interface)] + interface
        with self.path.open("r+b") as file:
            file.write(_HEADER.pack(b"OPCARVEW", FORMAT, self.size, self.checksum, identity.encode()))
        return identity


def write_weights(path: Path, buffers: Iterable[Buffer]) -> WeightsFile:
    """One tensor is in memory at a time, and equal ones are stored once."""
    offsets: dict[Buffer, int] = {}
    stored: dict[bytes, int] = {}
    checksum = 0
    with path.open("wb") as file:
        file.write(bytes(_HEADER.size))
        for buffer in buffers:
            assert buffer.data is not None
            tensor = buffer.data().resolve_conj().resolve_neg()
            raw = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(-1).view(torch.uint8).numpy()
            if buffer.role == "state" and not raw.any():
                continue
            digest = hashlib.sha256(raw.data).digest()
            if digest not in stored:
                stored[digest] = file.tell()
                for part in (raw.data, bytes(aligned(raw.size) - raw.size)):
                    file.write(part)
                    checksum = zlib.crc32(part, checksum)
            offsets[buffer] = stored[digest]
        return WeightsFile(path, offsets, file.tell(), hashlib.sha256(b"".join(stored)).digest(), checksum)


def bytes_besides(programs: Iterable[Program], weights: Weights, arithmetic: Arithmetic) -> int:
    """At most how much of the file is not the `weights`: header, state and plain constants. Ask before `select`."""
    buffers: set[Buffer] = set()
    for program in programs:
        needed = {step.out for step in program.computations if step.out.role != "temporary" or step.out.pinned}
        for step in reversed(program.steps):
            if not isinstance(step, Computation) or step.out in needed:
                counted = step.weight_operand if isinstance(step, WeightedStep) and step.weight else None
                needed.update(each for each in step.reads() if each is not counted)
        buffers |= needed
    total = _HEADER.size
    for buffer in buffers:
        if buffer.data is None or (buffer.role == "state" and not buffer.data().any()):
            continue
        if buffer.known is None:
            total += aligned(byte_count(buffer))
        elif not weights.packed_twin(buffer.known):
            total += aligned(byte_count(buffer) // (2 if is_narrowed(buffer.known, arithmetic.constants) else 1))
    return total
