"""The result of `cache`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CacheSection:
    """One section of the cache, which is bounded by itself."""

    name: str
    entries: int
    """The number of cached results."""
    bytes: int
    """Their size on disk."""
    max_bytes: int
    """The size past which the least recently used are removed."""


@dataclass(frozen=True)
class CacheContents:
    """What the cache holds."""

    folder: str
    sections: tuple[CacheSection, ...]
    removed_bytes: int | None
    """The bytes that clearing it removed, or None if it was not cleared."""
