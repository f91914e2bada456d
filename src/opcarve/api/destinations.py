"""This module refuses an output's path at once, where writing it would fail only after minutes of work."""

import os

from opcarve.common.paths import user_path
from opcarve.errors import InputError


def require_writable(path: str | os.PathLike[str]) -> None:
    """Raise `InputError` unless the nearest folder above the path that exists can be written."""
    folder = next(parent for parent in user_path(path).absolute().parents if os.path.lexists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"cannot write {path}: {folder} is not a writable folder; choose another place")
