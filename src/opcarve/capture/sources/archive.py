"""This module finds what a `.pt2` file holds, without importing torch or running anything from it."""

import os
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from opcarve.errors import InputError

MAX_MEMBERS = 1_000_000
MAX_GRAPH_BYTES = 1 << 30
MAX_UNPACKED_BYTES = 1 << 38
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError)
"""`zipfile` raises any of these on a damaged file."""

_OLD_GRAPH = "serialized_exported_program.json"
_CHUNK_BYTES = 1 << 20
_HEADER_BYTES = 64
_ZIP_MAGIC = b"PK\x03\x04"
_SAVE = "save it with torch.export.save(torch.export.export(model, args), 'model.pt2')"


@dataclass(frozen=True)
class Archive:
    """An archive is a `.pt2` file that holds at least one graph."""

    path: Path
    graphs: dict[str, str]
    """The zip member of each graph, by model name."""
    has_compiled_code: bool

    @property
    def delegating(self) -> list[str]:
        """Return the names of the graphs that call compiled code."""
        return [name for name in self.graphs if b"higher_order.executorch_call_delegate" in self.read_graph(name)]

    @property
    def programs(self) -> list[str]:
        """Return the names of the graphs that the user exported, leaving out a package's delegating counterparts."""
        delegating = self.delegating if len(self.graphs) > 1 else []
        return [name for name in self.graphs if name not in delegating] or delegating

    def read_graph(self, name: str) -> bytes:
        """Return a graph's JSON, checked against its CRC."""
        with zipfile.ZipFile(self.path) as archive:
            return _read(archive, self.graphs[name], self.path, keep=True)

    @property
    def has_old_layout(self) -> bool:
        """Return whether torch 2.7 or earlier wrote it, as one program with no folders."""
        return _OLD_GRAPH in self.graphs.values()

    def check_members(self) -> None:
        """Check every CRC, which torch's loader does not."""
        with zipfile.ZipFile(self.path) as archive:
            for member in archive.namelist():
                _read(archive, member, self.path, keep=False)


def _read(archive: zipfile.ZipFile, member: str, path: Path, *, keep: bool) -> bytes:
    """Read a member to its end, where `zipfile` checks the CRC, and return its bytes if `keep`."""
    try:
        with archive.open(member) as stream:
            if keep:
                return stream.read()
            while stream.read(_CHUNK_BYTES):
                pass
    except ZIP_ERRORS as error:
        raise InputError(f"{path} is damaged: {member} fails its checksum; copy or export the model again") from error
    return b""


def _first_bytes(path: Path) -> bytes:
    if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises on a name that is too long.
        raise InputError(f"{path} does not exist; check the path")
    if not path.is_file():
        raise InputError(f"{path} is not a regular file; give a .pt2 file")
    try:
        with path.open("rb") as stream:
            return stream.read(_HEADER_BYTES)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check its permissions") from error


def _require_zip(path: Path) -> None:
    """Refuse a file that does not start as a zip file does, naming what it is instead."""
    start = _first_bytes(path)
    if not start:
        raise InputError(f"{path} is empty; copy or export the model again")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull`")
    if path.suffix.lower() in (".onnx", ".ort") and not start.startswith(b"PK"):
        raise InputError(
            f"{path} is an ONNX model, and this command takes PyTorch's; give the model that it was exported from, as "
            "file.py:factory, hf:ID or a .pt2 file"
        )
    is_pickle = start.startswith(b"\x80")
    is_safetensors = start[8:9] == b"{"  # Its JSON header follows an 8-byte length.
    if is_pickle or is_safetensors:
        raise InputError(f"{path} holds weights (a state dict or pickle) but no graph; load the model and {_SAVE}")
    if not _ZIP_MAGIC.startswith(start[: len(_ZIP_MAGIC)]):
        raise InputError(f"{path} is not a .pt2 archive; {_SAVE}")


def _members(path: Path) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(path) as archive:
            # An archive holds smaller ones, and cut short it can pass for one of them.
            if min((member.header_offset for member in archive.infolist()), default=0) != 0:
                raise zipfile.BadZipFile
            return archive.infolist()
    except ZIP_ERRORS as error:
        raise InputError(f"{path} is truncated: its table of contents is missing; copy or export it again") from error


def open_archive(path: Path) -> Archive:
    """Open an exported program, and refuse by name the other things that torch saves."""
    _require_zip(path)
    members = _members(path)
    if len(members) > MAX_MEMBERS or sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_MEMBERS:,} members and 256 GiB; export a smaller model")
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise InputError(f"{path} is damaged, or packed in a way that torch cannot read; copy or export it again")
    by_inner_path = {member.filename.partition("/")[2]: member for member in members}
    graphs = {Path(name).stem: member for name, member in by_inner_path.items() if Path(name).match("models/*.json")}
    if old := next((member for member in members if member.filename == _OLD_GRAPH), None):
        graphs["model"] = old
    has_compiled_code = any(name.startswith("data/aotinductor/") for name in by_inner_path)
    if any(member.file_size > MAX_GRAPH_BYTES for member in graphs.values()):
        raise InputError(f"{path} has a graph past the limit of 1 GiB of JSON; export a smaller model")
    if graphs:
        return Archive(path, {name: member.filename for name, member in graphs.items()}, has_compiled_code)
    if has_compiled_code:
        raise InputError(f"{path} is an AOTInductor package with no graph in it; give the program it was compiled from")
    if "constants.pkl" in by_inner_path or "bytecode.pkl" in by_inner_path:
        raise InputError(f"{path} is a TorchScript file, not an exported program; take the Python model and {_SAVE}")
    if "data.pkl" in by_inner_path:
        raise InputError(f"{path} holds weights (a state dict or pickle) but no graph; load the model and {_SAVE}")
    raise InputError(f"{path} is a zip file with no graph that this torch reads; {_SAVE}")
