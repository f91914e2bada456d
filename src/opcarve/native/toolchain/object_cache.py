"""Keeps the objects of compiled kernels, so that a build which is run again need not compile them again."""

import base64
import hashlib
from collections.abc import Callable
from pathlib import Path

from opcarve.common import cache

SECTION = "objects"


def _sources_digest(folder: Path) -> str:
    sources = {
        str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.rglob("*.[ch]")
    }
    return cache.digest(sources)


def fetch_or_compile(out: Path, command: object, compile_object: Callable[[], None]) -> None:
    """Write the object file `out`. It is found again by `command`, a JSON value, and all the C in its folder."""
    objects, key = cache.Cache(SECTION), cache.digest(out.name, command, _sources_digest(out.parent))
    if stored := objects.get(key):
        out.write_bytes(base64.b64decode(stored))
    else:
        compile_object()
        objects.put(key, base64.b64encode(out.read_bytes()).decode())
