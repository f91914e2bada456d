"""Runs samples through a build that this process cannot load: under qemu, in Node, or as a static program.

A small program, from the `replay` templates, reads the number of samples and then the samples, and writes a result for
each. Numbers are 64 bits, little-endian, and a block is its length and then its bytes.

    sample:  the entry's number; each dynamic axis's length; each input as a block
    result:  an error as a block; if that is empty, each output's shape and elements as blocks, then each written input
"""

import io
import struct
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from opcarve.common.compare import as_array
from opcarve.errors import InputError
from opcarve.native.emit.build import GeneratedSources
from opcarve.native.emit.interface import replay_source
from opcarve.native.frontend.signature import Signature
from opcarve.native.toolchain import bare_metal
from opcarve.reference.eager import RunResult
from opcarve.reference.samples import Inputs

Exchange = Callable[[bytes], subprocess.CompletedProcess[bytes]]
"""Runs the program on the encoded samples."""
_NUMBER = struct.Struct("<q")


@contextmanager
def _replay_source_file(folder: Path, sources: GeneratedSources) -> Iterator[Path]:
    """Write the program's source into a temporary folder beside the build."""
    name, target = sources.settings.name, sources.settings.target
    with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
        source = Path(temporary, "replay.mjs" if target.system == "wasm" else "replay.c").absolute()
        source.write_text(replay_source(name, sources.signatures, target), encoding="utf-8")
        yield source


@contextmanager
def replayer(folder: Path, sources: GeneratedSources) -> Iterator[tuple[str, ...]]:
    """Yield the program for a Linux or WebAssembly build, and its arguments."""
    settings = sources.settings
    with _replay_source_file(folder, sources) as source:
        if settings.target.system == "wasm":
            yield str(source), (folder / f"{settings.name}.js").as_uri()
        else:
            program = str(source.with_suffix(""))
            settings.toolchain.link_static(folder, settings.name, str(source), program)
            yield program, str(folder / f"{settings.name}.weights")


def through_pipes(command: Sequence[str], requests: bytes) -> subprocess.CompletedProcess[bytes]:
    """Run a command with the encoded samples as its standard input."""
    return subprocess.run(command, input=requests, capture_output=True, check=False)


@contextmanager
def microcontroller_replayer(folder: Path, sources: GeneratedSources, emulator: str) -> Iterator[Exchange]:
    """Yield the exchange with an emulated microcontroller. It has no pipes, so the bytes go through files."""
    settings = sources.settings
    core = settings.target.microcontroller
    assert core
    with _replay_source_file(folder, sources) as source:
        program = settings.toolchain.link_for_emulator(folder, settings.name, source)
        results = source.with_name("results")

        def exchange(requests: bytes) -> subprocess.CompletedProcess[bytes]:
            source.with_name("requests").write_bytes(requests)
            results.write_bytes(b"")
            done = bare_metal.emulate(emulator, core, program)
            return subprocess.CompletedProcess(done.args, done.returncode, results.read_bytes(), b"the core faulted")

        yield exchange


def _encode_inputs(signature: Signature, inputs: Inputs) -> bytes:
    arrays = {spec.name: as_array(inputs[spec.name]).astype(spec.dtype) for spec in signature.inputs}
    lengths = dict(inputs)  # An integer input is an axis of its own.
    for name, array in arrays.items():
        lengths |= {f"{name}:{axis}": length for axis, length in enumerate(array.shape)}
    numbers = [_NUMBER.pack(lengths[axis.name]) for axis in signature.axes]
    blocks = [_NUMBER.pack(array.nbytes) + array.tobytes() for array in arrays.values()]
    return b"".join(numbers + blocks)


def _read(stream: io.BytesIO, count: int) -> bytes:
    if len(data := stream.read(count)) != count:
        raise EOFError
    return data


def _read_block(stream: io.BytesIO) -> bytes:
    (length,) = _NUMBER.unpack(_read(stream, _NUMBER.size))
    return _read(stream, length)


def _read_result(stream: io.BytesIO, signature: Signature, inputs: Inputs) -> RunResult:
    if error := _read_block(stream):
        return error.decode(errors="replace")
    arrays = {}
    for spec in signature.outputs:
        shape = np.frombuffer(_read_block(stream), "<i8")
        arrays[spec.name] = np.frombuffer(_read_block(stream), spec.dtype).reshape(shape)
    for spec in signature.inputs:
        if spec.mutated:
            arrays[spec.name] = np.frombuffer(_read_block(stream), spec.dtype).reshape(inputs[spec.name].shape)
    return arrays


def replay(
    exchange: Exchange, signatures: Mapping[str, Signature], calls: Sequence[tuple[str, Inputs]]
) -> Iterator[RunResult]:
    """Make the calls in one context, and yield for each its outputs and the inputs that it wrote, or why it failed."""
    numbers = {entry: _NUMBER.pack(number) for number, entry in enumerate(signatures)}
    samples = [numbers[entry] + _encode_inputs(signatures[entry], inputs) for entry, inputs in calls]
    try:
        done = exchange(_NUMBER.pack(len(samples)) + b"".join(samples))
    except OSError as error:
        raise InputError(f"cannot run {error.filename} to verify the build: {error.strerror}; reinstall it") from error
    stream = io.BytesIO(done.stdout)
    for entry, inputs in calls:
        try:
            yield _read_result(stream, signatures[entry], inputs)
        except EOFError:
            message = done.stderr.decode(errors="replace").strip().partition("\n")[0]
            yield f"{Path(done.args[0]).name} stopped with code {done.returncode}: {message}".removesuffix(": ")
