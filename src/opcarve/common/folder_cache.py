"""Compiled pieces in the cache: each is a folder with the checksums of its files."""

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
_INDEX = "entry.json"
_COPIED_BYTES = 16 << 20
_ROOM_BYTES = 8 << 20

Opened = TypeVar("Opened")


def max_bytes() -> int:
    text = os.environ.get("OPCARVE_CACHE_MAX_BYTES") or str(MAX_BYTES)
    if not text.isdecimal():
        raise InputError(f"OPCARVE_CACHE_MAX_BYTES is {text!r}; set it to a whole number of bytes")
    return int(text)


def _index(key: str, folder: Path) -> bytes:
    sums = {}
    for path in sorted(folder.iterdir()):
        if path.name != _INDEX:
            with path.open("rb") as file:
                sums[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return json.dumps({"format": FORMAT, "key": key, "sha256": sums}).encode()


def _replicate(source: Path, target: Path) -> None:
    """Code is copied, so that damage to the cache cannot reach a process that has it mapped. Weights are linked."""
    target.mkdir()
    for path in source.iterdir():
        if path.stat().st_size > _COPIED_BYTES:
            with suppress(OSError):
                os.link(path, target / path.name)
                continue
        shutil.copyfile(path, target / path.name)


def _fetch(entry: Path, copy: Path) -> bool:
    try:
        _replicate(entry, copy)
        intact = (copy / _INDEX).read_bytes() == _index(entry.name, copy)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise  # The entry is not to blame.
        return False
    with suppress(OSError):
        os.utime(entry)
    return intact


def _has_room(place: Path) -> bool:
    """Only a write tells: the disk may have room that a quota denies."""
    try:
        with tempfile.TemporaryFile(dir=place) as probe:
            probe.write(bytes(_ROOM_BYTES))
    except OSError:
        return False
    return True


def _open_in(
    place: Path, cache: Cache, key: str | None, fill: Callable[[Path], None], load: Callable[[Path], Opened]
) -> Opened:
    found, made, stored, damaged = (place / name for name in ("found", "made", "stored", "damaged"))
    if key is not None and os.path.lexists(cache.folder / key):
        if _fetch(cache.folder / key, found):
            return load(found)
        with suppress(OSError):
            (cache.folder / key).rename(damaged)
    made.mkdir()
    fill(made)
    opened = load(made)
    if key is not None:
        with suppress(OSError):  # Another process may have stored the same piece first.
            _replicate(made, stored)
            (stored / _INDEX).write_bytes(_index(key, stored))
            stored.rename(cache.folder / key)
    cache.trim()
    return opened


def open_cached(key: str | None, fill: Callable[[Path], None], load: Callable[[Path], Opened]) -> Opened:
    """`load` the files that `fill` writes, calling `fill` only if the cache has no intact copy under `key`.

    `load` gets a private folder that is gone afterwards, so eviction by another process cannot disturb it. If the
    cache cannot be written or fills up, the work is done in the system's temporary folder.
    """
    cache = Cache(SECTION, max_bytes())
    with ExitStack() as stack:
        place = None
        try:
            place = stack.enter_context(cache.work_folder())
            return _open_in(place, cache, key, fill, load)
        except Exception:  # A compiler or an exporter reports a full disk in its own way.
            if place is not None and _has_room(place):
                raise
    log.info("%s is full or cannot be written; working in %s", cache.folder, tempfile.gettempdir())
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as spare:
        return _open_in(Path(spare), cache, key, fill, load)
