"""A cache on disk: addressed by content, atomic, bounded, and safe under concurrent processes.

A cache entry is a file or a folder under `<root>/v<FORMAT>/<section>/`. It appears by one rename and never changes, so
readers need no lock. Names that start with a dot are drafts. A cache that cannot be read or written only costs time.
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

from opcarve.common.files import locked
from opcarve.common.paths import user_path

FORMAT = 1
MAX_BYTES = 1 << 30
"""The default bound of one section."""
_DISK_BLOCK_BYTES = 4096
_MAX_DRAFT_AGE_SECONDS = 24 * 3600
_WORK_FOLDER = "work"
_TRIMS_TO_FILL_FREE_SPACE = 16
"""Other processes write to the same section, so one trims again once it has used a sixteenth of the free space."""


def root() -> Path:
    """Return the cache's folder: `OPCARVE_CACHE_DIR`, or the user's usual place for caches."""
    return user_path(os.environ.get("OPCARVE_CACHE_DIR") or platformdirs.user_cache_dir("opcarve"))


def digest(*parts: Any) -> str:
    """Return the cache key for these JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


@cache
def versions(*distributions: str) -> tuple[str, ...]:
    """Return `name==version` for those of the distributions that are installed, without importing them."""
    pins = []
    for name in distributions:
        with suppress(PackageNotFoundError):
            pins.append(f"{name}=={version(name)}")
    return tuple(pins)


@cache
def source_digest() -> str:
    """Return a hash of opcarve's Python source, which in a checkout changes more often than its version does."""
    hasher = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        hasher.update(path.read_bytes())
    return hasher.hexdigest()


@dataclass(frozen=True)
class CacheEntry:
    """A file or a folder in a section of the cache."""

    path: Path
    size: int
    """Its bytes on disk, in whole blocks."""
    last_used: float
    """Its modification time, which every read renews."""


def _disk_bytes(path: Path) -> int:
    files = [member for member in path.rglob("*") if member.is_file()] if path.is_dir() else [path]
    blocks = sum(-(-file.stat().st_size // _DISK_BLOCK_BYTES) for file in files)
    return blocks * _DISK_BLOCK_BYTES


def _draft_name() -> str:
    return f".{secrets.token_hex(8)}"


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            # It is renamed first, so that no reader finds half a folder.
            shutil.rmtree(path.rename(path.with_name(_draft_name())))
        else:
            path.unlink()


class Cache:
    """One section of the cache, which evicts its least recently used entries once it passes `max_bytes`."""

    def __init__(self, section: str, max_bytes: int = MAX_BYTES) -> None:
        self.folder = root() / f"v{FORMAT}" / section
        self._max_bytes = max_bytes
        self._bytes_until_trim = 0

    def get(self, key: str) -> Any:
        """Return the stored JSON value, or None if there is none or it is damaged."""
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
        """Store a JSON value, or do nothing if the cache cannot be written."""
        draft = self.folder / _draft_name()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps([digest(key, value), value]), encoding="utf-8")
            self._bytes_until_trim -= _disk_bytes(draft)
            draft.replace(self.folder / key)
        except OSError:
            _remove(draft)
            return
        if self._bytes_until_trim < 0:
            self.trim()

    def entries(self) -> Iterator[CacheEntry]:
        """Yield everything in the section, drafts included."""
        for path in self.folder.glob("*"):
            with suppress(OSError):  # Another process may remove it meanwhile.
                yield CacheEntry(path, _disk_bytes(path), path.stat().st_mtime)

    @contextmanager
    def work_folder(self) -> Iterator[Path]:
        """Yield an empty folder beside the entries that is gone afterwards. After a kill, the next one removes it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self._remove_abandoned_work()
        with (
            tempfile.TemporaryDirectory(prefix=".", dir=self.folder, ignore_cleanup_errors=True) as draft,
            locked(Path(draft)),
        ):
            work = Path(draft, _WORK_FOLDER)
            work.mkdir()
            yield work

    def _remove_abandoned_work(self) -> None:
        """Remove the work folders of killed processes. A living one locks the parent before it makes the folder."""
        for work in list(self.folder.glob(f".*/{_WORK_FOLDER}")):
            with suppress(OSError), locked(work.parent, wait=False) as is_abandoned:
                if is_abandoned:
                    shutil.rmtree(work.parent)

    def trim(self) -> None:
        """Remove the least recently used entries past the bound, and drafts that a dead process left."""
        self._remove_abandoned_work()
        total_bytes = kept_bytes = 0
        for entry in sorted(self.entries(), key=lambda entry: -entry.last_used):
            if entry.path.name.startswith("."):
                if entry.last_used < time.time() - _MAX_DRAFT_AGE_SECONDS:
                    _remove(entry.path)
                continue
            total_bytes += entry.size
            if total_bytes > self._max_bytes:
                _remove(entry.path)
            else:
                kept_bytes = total_bytes
        self._bytes_until_trim = (self._max_bytes - kept_bytes) // _TRIMS_TO_FILL_FREE_SPACE

    def clear(self) -> None:
        """Remove everything in the section."""
        for entry in self.entries():
            _remove(entry.path)
