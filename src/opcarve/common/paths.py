"""Paths as users give them. Wheels carry this module, and not `files`, which needs more than the standard library."""

import os
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """Return the path with `~` expanded. A name such as `~draft` stays as it is, where `Path.expanduser` raises."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
