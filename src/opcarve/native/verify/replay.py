"""Run samples through a build that this process cannot load: under qemu, in Node, or as a static program.

The program reads every sample from its input and answers each on its output. Numbers are 64 bits, little-endian, and
a block is its length and then its bytes.

    sample:  the entry's number; each dynamic axis's length; each input as a block
    answer:  an error as a block; if that is empty, each output's shape and elements as blocks, then each written input
"""

import io
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from opcarve.common.compare import as_array
from opcarve.errors import InputError
from opcarve.native.emit.folder import GeneratedSources
from opcarve.native.emit.sources import replay_source
from opcarve.native.frontend.signature import Signature
from opcarve.native.toolchain import bare_metal as boards
from opcarve.native.toolchain.compilers import Toolchain
from opcarve.native.toolchain.targets import Target
from opcarve.reference.eager import RunResult
from opcarve.reference.samples import Inputs

Exchange = Callable[[bytes], subprocess.CompletedProcess[bytes]]
"""Runs the program on its input."""


def find_emulator(target: Target) -> str | None:
    return next(filter(None, map(shutil.which, target.emulators)), None)


@contextmanager
def replayer(folder: Path, written: GeneratedSources, toolchain: Toolchain) -> Iterator[tuple[str, ...]]:
    """A program for the build's target, and its arguments."""
    name, target = written.name, written.target
    with tempfile.TemporaryDirectory(dir=folder.parent) as spare:
        source = Path(spare, "replay.mjs" if target.system == "wasm" else "replay.c")
        source.write_text(replay_source(name, written.signatures, target), encoding="utf-8")
        if target.system == "wasm":
            yield str(source), (folder / f"{name}.js").as_uri()
        else:
            toolchain.link_static(folder, name, str(source), program := str(source.with_suffix("")))
            yield program, str(folder / f"{name}.weights")


def through_pipes(command: Sequence[str], requests: bytes) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(command, input=requests, capture_output=True, check=False)


@contextmanager
def board_replayer(folder: Path, written: GeneratedSources, toolchain: Toolchain, emulator: str) -> Iterator[Exchange]:
    """A board has no pipes, so the samples and the answers go through files."""
    microcontroller = written.target.microcontroller
    assert microcontroller
    with tempfile.TemporaryDirectory(dir=folder.parent) as spare:
        source, answers = Path(spare, "replay.c").absolute(), Path(spare, "answers")
        source.write_text(replay_source(written.name, written.signatures, written.target), encoding="utf-8")
        program = toolchain.link_for_emulator(folder, written.name, source)

        def exchange(requests: bytes) -> subprocess.CompletedProcess[bytes]:
            Path(spare, "requests").write_bytes(requests)
            answers.write_bytes(b"")
            done = boards.emulate(emulator, microcontroller, program)
            return subprocess.CompletedProcess(done.args, done.returncode, answers.read_bytes(), b"the core faulted")

        yield exchange


def _request(signature: Signature, inputs: Inputs) -> bytes:
    arrays = {port.name: as_array(inputs[port.name]).astype(port.dtype) for port in signature.inputs}
    lengths = inputs | {
        f"{name}:{axis}": length for name, array in arrays.items() for axis, length in enumerate(array.shape)
    }
    parts = [struct.pack("<q", lengths[axis.name]) for axis in signature.axes]
    return b"".join([*parts, *(struct.pack("<q", array.nbytes) + array.tobytes() for array in arrays.values())])


def _read(stream: io.BytesIO, count: int) -> bytes:
    if len(data := stream.read(count)) != count:
        raise EOFError
    return data


def _block(stream: io.BytesIO) -> bytes:
    return _read(stream, *struct.unpack("<q", _read(stream, 8)))


def _answer(stream: io.BytesIO, signature: Signature, inputs: Inputs) -> RunResult:
    if error := _block(stream):
        return error.decode(errors="replace")
    arrays = {}
    for port in signature.outputs:
        shape = np.frombuffer(_block(stream), "<i8")
        arrays[port.name] = np.frombuffer(_block(stream), port.dtype).reshape(shape)
    for port in signature.inputs:
        if port.mutated:
            arrays[port.name] = np.frombuffer(_block(stream), port.dtype).reshape(inputs[port.name].shape)
    return arrays


def replay(
    exchange: Exchange, signatures: Mapping[str, Signature], calls: Sequence[tuple[str, Inputs]]
) -> Iterator[RunResult]:
    """For each call of an entry, in one context: its outputs and the inputs that it wrote to, or why it failed."""
    numbers = {entry: struct.pack("<q", number) for number, entry in enumerate(signatures)}
    samples = [numbers[entry] + _request(signatures[entry], inputs) for entry, inputs in calls]
    requests = struct.pack("<q", len(samples)) + b"".join(samples)
    try:
        done = exchange(requests)
    except OSError as error:
        raise InputError(f"cannot run {error.filename} to verify the build: {error.strerror}; reinstall it") from error
    stream = io.BytesIO(done.stdout)
    for entry, inputs in calls:
        try:
            yield _answer(stream, signatures[entry], inputs)
        except EOFError:
            said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
            yield f"{Path(done.args[0]).name} stopped with code {done.returncode}: {said}".removesuffix(": ")
