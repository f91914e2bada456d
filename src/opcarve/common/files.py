"""Paths as users give them, locks on folders, and writing a file so that readers never see a part of it."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from opcarve.errors import InputError

_SCRATCH_PREFIX = ".opcarve-scratch-"


def user_path(path: str | os.PathLike[str]) -> Path:
    """The path with `~` expanded. A name that only begins with one stays, where `Path.expanduser` raises."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _remove_abandoned_scratch(parent: Path) -> None:
    for folder in parent.glob(f"{_SCRATCH_PREFIX}*"):
        with suppress(OSError), locked(folder, wait=False) as abandoned:
            if abandoned:
                shutil.rmtree(folder)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield an empty folder in `parent` that is gone afterwards. After a kill, the next one made there clears it."""
    parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_scratch(parent)
    while True:
        with ExitStack() as stack:
            made = tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=parent, ignore_cleanup_errors=True)
            folder = Path(stack.enter_context(made))
            with suppress(FileNotFoundError):
                stack.enter_context(locked(folder))
            if folder.exists():  # Until it was locked, another process could take it for an abandoned one.
                yield folder
                return


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, with the same suffix, that becomes `path` when the block ends well."""
    target = Path(os.path.realpath(user_path(path)))
    try:
        if os.fspath(path).endswith(os.sep) or (target.exists() and not target.is_file()):
            raise InputError(f"{path} is not a regular file; name a file to write")
        with scratch_folder(target.parent) as scratch:
            draft = scratch / f"draft{target.suffix}"
            yield draft
            if target.exists():
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
    except OSError as error:
        raise cannot_write(path, error) from error


def cannot_write(path: str | os.PathLike[str], error: OSError) -> InputError:
    return InputError(f"cannot write {path}: {error.strerror or error}; choose another place")


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Yield whether the lock on this file or folder is held. Locking a folder leaves no file among the user's."""
    if os.name == "nt":  # It has no such locks, and cannot open a folder.
        yield False
        return
    import fcntl

    descriptor = os.open(path, os.O_RDONLY)
    try:
        held = False
        with suppress(OSError):  # Another process holds it, or the file system has no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = True
        yield held
    finally:
        os.close(descriptor)
