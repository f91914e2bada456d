"""A cache on disk: addressed by content, atomic, bounded, and safe under concurrent processes.

An entry is a file or a folder under `<root>/v<FORMAT>/<section>/`. It appears by one rename and never changes, so
readers need no lock. A cache that cannot be read or written only costs time.
"""

import hashlib
import json
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import platformdirs

from opcarve.common.files import locked, user_path

FORMAT = 1
MAX_BYTES = 1 << 30
_BLOCK = 4096
_DRAFT_SECONDS = 24 * 3600
_WORK = "work"


def root() -> Path:
    return user_path(os.environ.get("OPCARVE_CACHE_DIR") or platformdirs.user_cache_dir("opcarve"))


def digest(*parts: Any) -> str:
    """The key for these JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


@cache
def versions(*distributions: str) -> tuple[str, ...]:
    """`name==version` for each, without importing it."""
    found = []
    for name in distributions:
        with suppress(PackageNotFoundError):
            found.append(f"{name}=={version(name)}")
    return tuple(found)


@cache
def source_digest() -> str:
    """A key for opcarve's source, which changes more often than its version does in a checkout."""
    hashed = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        hashed.update(path.read_bytes())
    return hashed.hexdigest()


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    """Bytes on disk, in whole blocks."""
    used: float


def _size(path: Path) -> int:
    files = [each for each in path.rglob("*") if each.is_file()] if path.is_dir() else [path]
    return sum(-(-each.stat().st_size // _BLOCK) * _BLOCK for each in files)


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            # Renamed first, so that no reader finds half a folder.
            shutil.rmtree(path.rename(path.with_name(f".{secrets.token_hex(8)}")))
        else:
            path.unlink()


class Cache:
    def __init__(self, section: str, max_bytes: int = MAX_BYTES) -> None:
        self.folder = root() / f"v{FORMAT}" / section
        self._max_bytes = max_bytes
        self._room = 0

    def get(self, key: str) -> Any:
        """The stored JSON value, or None if there is none or it is damaged."""
        path = self.folder / key
        try:
            checksum, value = json.loads(path.read_bytes())
        except (OSError, ValueError, TypeError):
            return None
        if checksum != digest(key, value):
            return None
        with suppress(OSError):
            os.utime(path)
        return value

    def put(self, key: str, value: Any) -> None:
        draft = self.folder / f".{secrets.token_hex(8)}"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps([digest(key, value), value]), encoding="utf-8")
            self._room -= _size(draft)
            draft.replace(self.folder / key)
        except OSError:
            _remove(draft)
            return
        if self._room < 0:
            self.trim()

    def entries(self) -> Iterator[Entry]:
        for path in self.folder.glob("*"):
            with suppress(OSError):  # Another process may remove it meanwhile.
                yield Entry(path, _size(path), path.stat().st_mtime)

    @contextmanager
    def work_folder(self) -> Iterator[Path]:
        """An empty folder beside the entries, which is gone afterwards. After a kill, the next one made clears it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self._remove_abandoned()
        with (
            tempfile.TemporaryDirectory(prefix=".", dir=self.folder, ignore_cleanup_errors=True) as place,
            locked(Path(place)),
        ):
            (work := Path(place, _WORK)).mkdir()
            yield work

    def _remove_abandoned(self) -> None:
        """A living process holds its workplace's lock from before the folder inside it is made."""
        for work in list(self.folder.glob(f".*/{_WORK}")):
            with suppress(OSError), locked(work.parent, wait=False) as abandoned:
                if abandoned:
                    shutil.rmtree(work.parent)

    def trim(self) -> None:
        """Remove the least recently used entries past the bound, and drafts that a dead process left."""
        self._remove_abandoned()
        total = kept = 0
        for entry in sorted(self.entries(), key=lambda entry: -entry.used):
            if entry.path.name.startswith("."):
                if entry.used < time.time() - _DRAFT_SECONDS:
                    _remove(entry.path)
            elif (total := total + entry.size) > self._max_bytes:
                _remove(entry.path)
            else:
                kept = total
        # Other processes fill the same room, so look again well before it is used up.
        self._room = (self._max_bytes - kept) // 16

    def clear(self) -> None:
        for entry in self.entries():
            _remove(entry.path)
