"""Writing files so that no reader sees a part of one, and no kill leaves litter for good."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from opcarve.common.paths import user_path
from opcarve.errors import InputError

_SCRATCH_PREFIX = ".opcarve-scratch-"


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Lock an existing file or folder against other processes, and yield whether the lock is held.

    It is not held if another process has it and `wait` is false, or if the file system has no locks. The system frees
    it when its holder dies. Locking a folder itself, unlike `filelock.FileLock`, leaves no lock file among the user's.
    """
    if os.name == "nt":  # Windows cannot open a folder.
        yield False
        return
    import filelock  # It is slow to import, and most commands lock nothing.

    descriptor = os.open(path, os.O_RDONLY)
    try:
        is_held = False
        with suppress(OSError):
            is_held = filelock.lock_descriptor(descriptor, blocking=wait)
        yield is_held
    finally:
        os.close(descriptor)


def _remove_abandoned_scratch(parent: Path) -> None:
    """Remove the scratch folders whose processes were killed. A living process holds its folder's lock."""
    for folder in parent.glob(f"{_SCRATCH_PREFIX}*"):
        with suppress(OSError), locked(folder, wait=False) as is_abandoned:
            if is_abandoned:
                shutil.rmtree(folder)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield an empty folder in `parent` that is gone afterwards. After a kill, the next one made there removes it."""
    parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_scratch(parent)
    while True:
        with ExitStack() as stack:
            temporary = tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=parent, ignore_cleanup_errors=True)
            folder = Path(stack.enter_context(temporary))
            with suppress(FileNotFoundError):
                stack.enter_context(locked(folder))
            if folder.exists():  # Until it was locked, another process could take it for an abandoned one.
                yield folder
                return


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which atomically becomes `path` if the block raises nothing."""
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
    """Return the error to show when the system refuses a write."""
    return InputError(f"cannot write {path}: {error.strerror or error}; choose another place")


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write a UTF-8 file atomically, with the text's own line ends."""
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
