"""What a `.pt2` file holds, learned without importing torch or running anything from it."""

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
"""All that `zipfile` raises on a damaged file."""

_OLD_GRAPH = "serialized_exported_program.json"
_SAVE = "save it with torch.export.save(torch.export.export(model, args), 'model.pt2')"


@dataclass(frozen=True)
class Archive:
    path: Path
    graphs: dict[str, str]
    """The zip member of each graph, by model name."""
    has_compiled_code: bool

    @property
    def delegating(self) -> list[str]:
        """The graphs that call compiled code."""
        return [name for name in self.graphs if b"higher_order.executorch_call_delegate" in self.read_graph(name)]

    @property
    def programs(self) -> list[str]:
        """The graphs that the user exported. A delegate package has a twin of each, which calls its compiled code."""
        twins = self.delegating if len(self.graphs) > 1 else []
        return [name for name in self.graphs if name not in twins] or twins

    def read_graph(self, name: str) -> bytes:
        """A graph's JSON, checked against its CRC."""
        with zipfile.ZipFile(self.path) as archive:
            return _read(archive, self.graphs[name], self.path, keep=True)

    @property
    def has_old_layout(self) -> bool:
        """Until 2.7, torch wrote one program, with no folders."""
        return _OLD_GRAPH in self.graphs.values()

    def check_members(self) -> None:
        """Check every CRC, which torch's loader does not."""
        with zipfile.ZipFile(self.path) as archive:
            for member in archive.namelist():
                _read(archive, member, self.path, keep=False)


def _read(archive: zipfile.ZipFile, member: str, path: Path, *, keep: bool) -> bytes:
    try:
        with archive.open(member) as stream:
            if keep:
                return stream.read()
            while stream.read(1 << 20):
                pass
    except ZIP_ERRORS as error:
        raise InputError(f"{path} is damaged: {member} fails its checksum; copy or export the model again") from error
    return b""


def _members(path: Path) -> list[zipfile.ZipInfo]:
    if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises on a name that is too long.
        raise InputError(f"{path} does not exist; check the path")
    if not path.is_file():
        raise InputError(f"{path} is not a regular file; give a .pt2 file")
    try:
        with path.open("rb") as stream:
            start = stream.read(64)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check its permissions") from error
    if not start:
        raise InputError(f"{path} is empty; copy or export the model again")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull`")
    if path.suffix.lower() in (".onnx", ".ort") and not start.startswith(b"PK"):
        raise InputError(
            f"{path} is an ONNX model, and this command takes PyTorch's; give the model that it was exported from, as "
            "file.py:factory, hf:ID or a .pt2 file"
        )
    if start.startswith(b"\x80") or start[8:9] == b"{":
        raise InputError(f"{path} holds weights (a state dict or pickle) but no graph; load the model and {_SAVE}")
    if not b"PK\x03\x04".startswith(start[:4]):
        raise InputError(f"{path} is not a .pt2 archive; {_SAVE}")
    try:
        with zipfile.ZipFile(path) as archive:
            # An archive holds smaller ones, and cut short it can pass for one of them.
            if min((member.header_offset for member in archive.infolist()), default=0) != 0:
                raise zipfile.BadZipFile
            return archive.infolist()
    except ZIP_ERRORS as error:
        raise InputError(f"{path} is truncated: its table of contents is missing; copy or export it again") from error


def open_archive(path: Path) -> Archive:
    """Tell an exported program from the other things that torch saves as a zip file."""
    members = _members(path)
    if len(members) > MAX_MEMBERS or sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_MEMBERS:,} members and 256 GiB; export a smaller model")
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise InputError(f"{path} is damaged, or packed in a way that torch cannot read; copy or export it again")
    inner = {member.filename.partition("/")[2]: member for member in members}
    graphs = {Path(name).stem: each for name, each in inner.items() if Path(name).match("models/*.json")}
    if old := next((member for member in members if member.filename == _OLD_GRAPH), None):
        graphs["model"] = old
    compiled = any(name.startswith("data/aotinductor/") for name in inner)
    if any(member.file_size > MAX_GRAPH_BYTES for member in graphs.values()):
        raise InputError(f"{path} has a graph past the limit of 1 GiB of JSON; export a smaller model")
    if graphs:
        return Archive(path, {name: member.filename for name, member in graphs.items()}, compiled)
    if compiled:
        raise InputError(f"{path} is an AOTInductor package with no graph in it; give the program it was compiled from")
    if "constants.pkl" in inner or "bytecode.pkl" in inner:
        raise InputError(f"{path} is a TorchScript file, not an exported program; take the Python model and {_SAVE}")
    if "data.pkl" in inner:
        raise InputError(f"{path} holds weights (a state dict or pickle) but no graph; load the model and {_SAVE}")
    raise InputError(f"{path} is a zip file with no graph that this torch reads; {_SAVE}")
