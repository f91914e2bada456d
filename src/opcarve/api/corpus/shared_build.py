"""A build in Ray's object store, from which it reaches workers that share no disk with the driver."""

import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import opcarve
from opcarve.common import extras
from opcarve.common.cache import digest
from opcarve.common.folder_cache import open_cached
from opcarve.common.paths import user_path
from opcarve.common.records import manifest as manifest_file
from opcarve.errors import InputError
from opcarve.runtime import Network
from opcarve.runtime.folder import read_manifest

_SOURCE_SUFFIXES = (".c", ".h", ".a")
_PIECE_BYTES = 32 << 20


def _runtime_files(folder: Path) -> list[Path]:
    """Return the files of a build without its C, and without whatever else the user keeps in its folder."""
    names = {manifest_file.FILE, *read_manifest(folder).get("files", ())}
    return sorted(path for path in folder.iterdir() if path.name in names and path.suffix not in _SOURCE_SUFFIXES)


def build_digest(folder: Path) -> str:
    """Return a hash of all in a build that can change an answer."""
    checksums = {}
    for path in _runtime_files(folder):
        with path.open("rb") as file:
            checksums[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digest(checksums)


@dataclass(frozen=True)
class SharedBuild:
    """A handle on a build's files. They stay in the object store for as long as the handle and its maker live."""

    digest: str
    version: str
    """The release of opcarve that shared it."""
    pieces: Mapping[str, list[Any]]
    """Ray's references to the pieces of each file, by the file's name."""

    def _write(self, folder: Path) -> None:
        import ray

        for name, references in self.pieces.items():
            with (folder / name).open("wb") as file:
                for reference in references:
                    file.write(ray.get(reference))

    def open(self, load: Callable[[Path], Network]) -> Network:
        """Load the build by way of this machine's cache, where its actors share one copy of the weights."""
        if self.version != opcarve.__version__:
            raise InputError(f"a worker has opcarve {opcarve.__version__}; install {self.version} on every node")
        return open_cached(self.digest, self._write, load)


def share_build(folder: str | os.PathLike[str]) -> SharedBuild:
    """Put a build in the object store of the Ray cluster that this process is connected to, for `Predictor`."""
    extras.require("ray", "sharing a build")
    import ray

    path = user_path(folder)
    pieces = {}
    for source in _runtime_files(path):
        with source.open("rb") as file:
            pieces[source.name] = [ray.put(piece) for piece in iter(partial(file.read, _PIECE_BYTES), b"")]
    return SharedBuild(build_digest(path), opcarve.__version__, pieces)
