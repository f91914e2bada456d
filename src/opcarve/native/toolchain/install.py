"""Puts a finished build in place in one step, without ever costing the user a file of their own."""

import ctypes
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from opcarve.common.files import locked
from opcarve.common.paths import user_path
from opcarve.common.records import manifest
from opcarve.errors import InputError
from opcarve.runtime.folder import read_manifest

# These are Linux's values, for renameat2.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_MAX_SECONDS_TO_LOCK = 60
"""A draft that holds no build yet may be one whose maker is about to lock it, unless it is older than this."""


def _earlier_build_files(folder: Path) -> set[Path]:
    """Return the files of the earlier build in a folder. Any other folder that holds something is refused."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return set()
    try:
        return {folder / name for name in read_manifest(folder)["files"]}
    except (InputError, KeyError, TypeError):
        what = "is not empty and is not a build" if folder.is_dir() else "is a file"
        raise InputError(f"{folder} {what}; choose a new or empty folder for -o") from None


def _carry_over(old: Path, new: Path, built: set[Path]) -> None:
    """Keep what the user added to the earlier build."""
    for entry in old.iterdir():
        target = new / entry.name
        if entry.is_dir() and not entry.is_symlink():
            target.mkdir(exist_ok=True)
            _carry_over(entry, target, built)
        elif entry not in built:
            if os.path.lexists(target):
                raise InputError(f"{entry} is not part of the earlier build, and the new one needs its name; move it")
            try:
                os.link(entry, target, follow_symlinks=False)
            except OSError:
                shutil.copy2(entry, target, follow_symlinks=False)


def _swap(draft: Path, target: Path) -> None:
    """Replace `target` by `draft`, atomically where the file system can."""
    if not target.exists() or not any(target.iterdir()):
        draft.replace(target)
        return
    with suppress(AttributeError):
        if ctypes.CDLL(None).renameat2(_AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) == 0:
            return
    # This file system cannot exchange two folders.
    draft.with_name("earlier").mkdir()
    aside = target.replace(draft.with_name("earlier") / target.name)
    try:
        draft.replace(target)
    except BaseException:
        aside.replace(target)
        raise


def _remove_draft(place: Path) -> None:
    """Remove an abandoned draft. If the kill came in the middle of `_swap`, first put the earlier build back."""
    if (place / "build").exists() and (place / "earlier").exists():
        if (place / "earlier" / manifest.FILE).is_file():  # An older release left it, with no record of its place.
            return
        for aside in (place / "earlier").iterdir():
            aside.rename(place.parent / aside.name)
    shutil.rmtree(place)


def remove_abandoned_drafts(parent: Path) -> None:
    """Remove the drafts of builds that were killed. A live build holds its draft's lock."""
    for place in parent.glob(".opcarve-draft-*"):
        with suppress(OSError):
            has_files = any(entry.name != "lock" for entry in place.iterdir())
            if not has_files and time.time() - place.stat().st_mtime < _MAX_SECONDS_TO_LOCK:
                continue
            # A build that was killed while it removed its draft may have removed the lock already.
            with locked(place / "lock", wait=False) if (place / "lock").exists() else nullcontext(True) as is_abandoned:
                if is_abandoned:
                    _remove_draft(place)


def check_destination(out: str | os.PathLike[str]) -> Path:
    """Return `out` as an absolute path, or raise InputError if a build could not be installed there."""
    try:
        target = user_path(out).resolve()
        _earlier_build_files(target)
        if Path.cwd().is_relative_to(target):
            raise InputError(
                f"{target} is the current folder or holds it, and cannot be replaced; choose another for -o"
            )
        existing = next(parent for parent in target.parents if parent.exists())
    except OSError as error:
        raise InputError(f"cannot use {out}: {error.strerror}; choose another folder for -o") from error
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"cannot write in {existing}; choose another folder for -o")
    return target


@contextmanager
def _draft_beside(target: Path) -> Iterator[Path]:
    """Yield an empty folder on the same file system as `target`.

    Every release locks a draft by its file `lock`, so that none takes another's live draft for an abandoned one.
    """
    with tempfile.TemporaryDirectory(prefix=".opcarve-draft-", dir=target.parent, ignore_cleanup_errors=True) as place:
        lock, draft = Path(place, "lock"), Path(place, "build")
        lock.touch()
        with locked(lock):
            draft.mkdir()
            yield draft


@contextmanager
def installing(target: Path) -> Iterator[Path]:
    """Yield an empty folder that replaces `target` if the block ends well."""
    created = [parent for parent in target.parents if not parent.exists()]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned_drafts(target.parent)
        with _draft_beside(target) as draft:
            yield draft
            with locked(target.parent):  # Two builds into one place take turns.
                if built := _earlier_build_files(target):
                    _carry_over(target, draft, built)
                _swap(draft, target)
    except OSError as error:
        raise InputError(
            f"cannot write {target}: {error.strerror or error}; free some space or choose another folder"
        ) from error
    finally:
        for folder in created:
            with suppress(OSError):
                folder.rmdir()
