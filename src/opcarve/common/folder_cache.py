"""The cache of compiled partitions, in which every entry is a folder with the checksums of its files."""

import errno
import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

from opcarve.common.cache import Cache
from opcarve.errors import InputError

log = logging.getLogger(__name__)

SECTION = "pieces"
FORMAT = 1
MAX_BYTES = 4 << 30
_INDEX_FILE = "entry.json"
_MAX_COPIED_BYTES = 16 << 20
_FREE_SPACE_PROBE_BYTES = 8 << 20

Loaded = TypeVar("Loaded")


def max_bytes() -> int:
    """Return the bound of this section, which `OPCARVE_CACHE_MAX_BYTES` can set."""
    text = os.environ.get("OPCARVE_CACHE_MAX_BYTES") or str(MAX_BYTES)
    if not text.isdecimal():
        raise InputError(f"OPCARVE_CACHE_MAX_BYTES is {text!r}; set it to a whole number of bytes")
    return int(text)


def _index_of(key: str, folder: Path) -> bytes:
    """Return what the index file of an intact entry with these files holds."""
    checksums = {}
    for path in sorted(folder.iterdir()):
        if path.name != _INDEX_FILE:
            with path.open("rb") as file:
                checksums[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return json.dumps({"format": FORMAT, "key": key, "sha256": checksums}).encode()


def _replicate(source: Path, target: Path) -> None:
    """Copy a folder, but hard-link its large files, which are weights.

    Code is copied, so that damage to the cache cannot reach a process that has it mapped.
    """
    target.mkdir()
    for path in source.iterdir():
        if path.stat().st_size > _MAX_COPIED_BYTES:
            with suppress(OSError):
                os.link(path, target / path.name)
                continue
        shutil.copyfile(path, target / path.name)


def _fetch(entry: Path, copy: Path) -> bool:
    """Copy an entry out of the cache, and return whether the copy is intact."""
    try:
        _replicate(entry, copy)
        is_intact = (copy / _INDEX_FILE).read_bytes() == _index_of(entry.name, copy)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise  # The entry is not to blame.
        return False
    with suppress(OSError):
        os.utime(entry)
    return is_intact


def _store(folder: Path, entry: Path, draft: Path) -> None:
    """Put a copy of the folder in the cache, unless that fails or another process has stored the same entry first."""
    with suppress(OSError):
        _replicate(folder, draft)
        (draft / _INDEX_FILE).write_bytes(_index_of(entry.name, draft))
        draft.rename(entry)


def _has_free_space(folder: Path) -> bool:
    """Return whether a few megabytes can be written. Only a write tells, since a quota may deny free space."""
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(_FREE_SPACE_PROBE_BYTES))
    except OSError:
        return False
    return True


def _fetch_or_fill(
    work: Path, cache: Cache, key: str | None, fill: Callable[[Path], None], load: Callable[[Path], Loaded]
) -> Loaded:
    """Do the job of `open_cached` in the private folder `work`."""
    entry = None if key is None else cache.folder / key
    if entry is not None and os.path.lexists(entry):
        if _fetch(entry, work / "fetched"):
            return load(work / "fetched")
        with suppress(OSError):
            entry.rename(work / "damaged")
    filled = work / "filled"
    filled.mkdir()
    fill(filled)
    loaded = load(filled)
    if entry is not None:
        _store(filled, entry, draft=work / "draft")
    cache.trim()
    return loaded


def open_cached(key: str | None, fill: Callable[[Path], None], load: Callable[[Path], Loaded]) -> Loaded:
    """Return `load` of the files that `fill` writes, calling `fill` only if the cache has no intact copy under `key`.

    A key of None stores nothing. `load` gets a private folder that is gone afterwards, so eviction by another process
    cannot disturb it. If the cache cannot be written or fills up, the work is done in the system's temporary folder.
    """
    cache = Cache(SECTION, max_bytes())
    with ExitStack() as stack:
        work = None
        try:
            work = stack.enter_context(cache.work_folder())
            return _fetch_or_fill(work, cache, key, fill, load)
        except Exception:  # A compiler or an exporter reports a full disk in its own way.
            if work is not None and _has_free_space(work):
                raise
    log.info("%s is full or cannot be written; working in %s", cache.folder, tempfile.gettempdir())
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        return _fetch_or_fill(Path(temporary), cache, key, fill, load)
