"""Finding the pictures and the recordings in a folder."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff"),
    *(".avif", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm", ".pfm", ".tga"),
)
AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".mp2", ".m4a", ".m4b", ".aac", ".ac3", ".aif", ".aiff"),
    *(".aifc", ".amr", ".au", ".caf", ".mka", ".sph", ".wma", ".wv"),
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".ogv", ".wmv", ".flv", ".3gp"),
)
"""The suffixes of videos are among them, for their sound tracks."""


def _visible_in_natural_order(names: Iterable[str]) -> list[str]:
    """Return the names that are not hidden, with `2.npz` before `10.npz`."""

    def natural(name: str) -> list[int | str]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]

    return sorted(sorted(name for name in names if not name.startswith(".")), key=natural)


def walk_visible(root: Path, on_error: Callable[[OSError], None]) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Walk as `os.walk` does, but in natural order, without hidden names, and through links to each folder once."""
    visited: set[str] = set()
    for folder, subfolders, names in os.walk(root, onerror=on_error, followlinks=True):
        real_path = os.path.realpath(folder)
        if real_path in visited:
            subfolders.clear()
            continue
        visited.add(real_path)
        subfolders[:] = _visible_in_natural_order(subfolders)
        yield Path(folder), subfolders, _visible_in_natural_order(names)
