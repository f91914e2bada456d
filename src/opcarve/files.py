"""Paths as users give them, locks on folders, and writing a file so that readers never see a part of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from opcarve.errors import InputError


def user_path(path: str | os.PathLike[str]) -> Path:
    """The path with `~` expanded. A name that only begins with one stays, where `Path.expanduser` raises."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, with the same suffix, that becomes `path` when the block ends well."""
    target = Path(os.path.realpath(user_path(path)))
    draft = target.parent / f".{os.urandom(6).hex()}{target.suffix}"
    try:
        if os.fspath(path).endswith(os.sep) or (target.exists() and not target.is_file()):
            raise InputError(f"{path} is not a regular file; name a file to write")
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()  # Another library would report a refusal in its own way.
        yield draft
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}; choose another place") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Yield whether the lock on this file or folder is held. Locking a folder leaves no file among the user's."""
    import fcntl  # Windows has none, and the commands that lock nothing work there.

    descriptor = os.open(path, os.O_RDONLY)
    try:
        held = False
        with suppress(OSError):  # Another process holds it, or the file system has no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = True
        yield held
    finally:
        os.close(descriptor)
