"""Which columns a model reads, and the pictures or recordings that their values stand for."""

import io
import os
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from opcarve.common.media_files import AUDIO_SUFFIXES, IMAGE_SUFFIXES
from opcarve.common.task_registry import AUDIO, IMAGE, Flag
from opcarve.errors import InputError, listed

MEDIA_SUFFIXES = {IMAGE: IMAGE_SUFFIXES, AUDIO: AUDIO_SUFFIXES}
"""The inputs that are files, with the suffixes by which a folder is searched for them."""

_LISTED_COLUMNS = 40
_LONGEST_QUOTED_NAME = 60


class Request(NamedTuple):
    """All that is needed to answer a batch."""

    columns: list[list[Any]]
    """The values of each input."""
    errors: list[str | None]
    """For each row, what is already known to be wrong with it, or None."""


def matching_columns(names: Sequence[str], wanted: str) -> list[int]:
    """Return the indices of the columns with this name, or if there are none, with this name in any case."""
    exact = [index for index, name in enumerate(names) if name == wanted]
    return exact or [index for index, name in enumerate(names) if name.casefold() == wanted.casefold()]


def find_column(names: Sequence[str], wanted: str, source: object) -> int:
    """Return the index of a column, or refuse `source` with the names of those that it has."""
    matches = matching_columns(names, wanted)
    if len(matches) > 1:
        raise InputError(f"{source} has {len(matches)} columns called {wanted!r}; rename all but one")
    if not matches:
        known = listed([repr(name[:_LONGEST_QUOTED_NAME]) for name in names], _LISTED_COLUMNS)
        raise InputError(f"{source} has no column {wanted!r}; choose one with --column: {known}")
    return matches[0]


def column_list(column: str | Sequence[str] | None, inputs: Sequence[Flag], task: str) -> list[str]:
    """Return the columns that the user named, which may be none, or refuse more of them than the task has inputs."""
    columns = [] if column is None else [column] if isinstance(column, str) else column
    if not isinstance(columns, list | tuple) or not all(isinstance(name, str) for name in columns):
        raise InputError(f"column is {column!r:.60}; give a column's name, or a list of names")
    if len(columns) > len(inputs):
        taken = " and ".join(flag.keyword for flag in inputs)
        raise InputError(f"{len(columns)} columns were given, and to {task} this build takes only: {taken}")
    return list(columns)


def media_path(value: Any) -> str | None:
    """Return the path that a value of a media column names, or None if it holds the file itself, or neither."""
    if isinstance(value, Mapping) and value.get("bytes") is None:
        value = value.get("path")
    return value if isinstance(value, str) and value else None


def located(value: Any, folder: Path) -> Any:
    """Return a value of a media column, with a relative path made to start from `folder`."""
    path = media_path(value)
    return value if path is None else os.fspath(folder / path)


def open_media(value: Any) -> IO[bytes]:
    """Open a path, a file's bytes, or a record with `bytes` and `path`, as Hugging Face's datasets store media."""
    if (path := media_path(value)) is not None:
        try:
            if stat.S_ISREG(Path(path).stat().st_mode):  # Opening a pipe would wait for ever.
                return Path(path).open("rb")
            cause = "it is not a regular file"
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or str(error)
        raise InputError(f"cannot read the file: {cause}; check its path")
    content, name = (value.get("bytes"), value.get("path")) if isinstance(value, Mapping) else (value, None)
    if not isinstance(content, bytes):
        raise InputError("the value is neither a path nor a file's bytes; give one of the two")
    stream = io.BytesIO(content)
    if isinstance(name, str):
        stream.name = name  # FFmpeg tells some formats by their suffix.
    return stream


def with_file_contents(request: Request, inputs: Sequence[Flag]) -> Request:
    """Return a request with each file's content in place of its path, for a machine that may not have the files."""
    columns, errors = [list(values) for values in request.columns], list(request.errors)
    for flag, values in zip(inputs, columns, strict=False):
        for row, value in enumerate(values if flag in MEDIA_SUFFIXES else ()):
            if errors[row] is None and (path := media_path(value)):
                try:
                    with open_media(path) as file:
                        values[row] = {"bytes": file.read(), "path": path}
                except InputError as error:
                    errors[row] = str(error)
    return Request(columns, errors)
