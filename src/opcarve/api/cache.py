"""`cache`: what is stored, and clearing it."""

from opcarve.common import folder_cache
from opcarve.common.cache import MAX_BYTES, Cache, root
from opcarve.common.records.cache import CacheContents, CacheSection
from opcarve.errors import InputError


def _section(name: str) -> CacheSection:
    sizes = [entry.size for entry in Cache(name).entries() if not entry.path.name.startswith(".")]
    return CacheSection(
        name, len(sizes), sum(sizes), folder_cache.max_bytes() if name == folder_cache.SECTION else MAX_BYTES
    )


def cache(*, clear: bool = False) -> CacheContents:
    found = {path.name for path in Cache("").folder.glob("*/")}
    names = sorted(found | {folder_cache.SECTION})
    sections = tuple(map(_section, names))
    if not clear:
        return CacheContents(str(root()), sections, None)
    for name in names:
        stored = Cache(name, max_bytes=0)
        stored.trim()  # Unlike `clear`, this spares the drafts that other processes are writing.
    left = tuple(map(_section, names))
    if any(each.entries for each in left) and left == sections:
        raise InputError(f"cannot clear {root()}; check its permissions")
    return CacheContents(str(root()), left, sum(each.bytes for each in sections) - sum(each.bytes for each in left))
