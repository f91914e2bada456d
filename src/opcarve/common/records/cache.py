"""What the cache holds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CacheSection:
    name: str
    entries: int
    bytes: int
    max_bytes: int


@dataclass(frozen=True)
class CacheContents:
    folder: str
    sections: tuple[CacheSection, ...]
    removed_bytes: int | None
    """None unless it was cleared."""
