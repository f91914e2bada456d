"""Paths as users give them, and writing a file so that readers see the old one or the new one, never a part."""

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
