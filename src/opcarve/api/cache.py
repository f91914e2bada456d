"""This module holds `cache`, which lists what opcarve keeps on disk, and clears it."""

from opcarve.api import cached_builds
from opcarve.common import array_cache, folder_cache
from opcarve.common.cache import MAX_BYTES, Cache, root
from opcarve.common.records.cache import CacheContents, CacheSection
from opcarve.errors import InputError


def _section(name: str) -> CacheSection:
    """Return the size of a section, without its drafts, whose names start with a dot."""
    sizes = [entry.size for entry in Cache(name).entries() if not entry.path.name.startswith(".")]
    max_bytes = folder_cache.max_bytes() if name in (folder_cache.SECTION, array_cache.SECTION) else MAX_BYTES
    if name == cached_builds.SECTION:
        max_bytes = cached_builds.MAX_BYTES
    return CacheSection(name, len(sizes), sum(sizes), max_bytes)


def cache(*, clear: bool = False) -> CacheContents:
    """Return the size of each section of the cache. With `clear`, first remove every entry, and say how much went."""
    on_disk = {folder.name for folder in Cache("").folder.glob("*/")}
    names = sorted(on_disk | {folder_cache.SECTION})
    before = tuple(map(_section, names))
    if not clear:
        return CacheContents(str(root()), before, removed_bytes=None)
    for name in names:
        Cache(name, max_bytes=0).trim()  # Unlike `Cache.clear`, this spares the drafts that other processes write.
    after = tuple(map(_section, names))
    if after == before and any(section.entries for section in after):
        raise InputError(f"cannot clear {root()}; check its permissions")
    removed_bytes = sum(section.bytes for section in before) - sum(section.bytes for section in after)
    return CacheContents(str(root()), after, removed_bytes)
