"""Reads a list or a saved result as people save it, and quickly refuses one that is too large or too deep."""

import json
import os
import re
from typing import Any

from opcarve.common.paths import user_path
from opcarve.errors import InputError

_MAX_MEBIBYTES = 64
_MAX_BYTES = _MAX_MEBIBYTES << 20
_DOS_END_OF_FILE = "\x1a"


def read_text(path: str | os.PathLike[str]) -> str:
    """Return the text of a file in UTF-8, UTF-16 or UTF-32, with `\\n` line ends."""
    try:
        with user_path(path).open("rb") as stream:
            data = stream.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}; check the path") from error
    if len(data) > _MAX_BYTES:
        raise InputError(f"{path} is past the limit of {_MAX_MEBIBYTES} MiB; give an operator list or a snapshot")
    text = data.decode(json.detect_encoding(data), errors="replace").rstrip(_DOS_END_OF_FILE)
    if re.search(r"[\x00-\x08]", text):
        raise InputError(f"{path} is not a text file; give an operator list or a snapshot")
    if not text.strip():
        raise InputError(f"{path} is empty; write it again")
    text = re.sub(r"\r\n?", "\n", text)
    # Joining files leaves byte order marks, and copying from a web page leaves no-break spaces.
    text = text.replace("\ufeff", "").replace("\xa0", " ")
    # A fence comes along when a list is copied from Markdown. Its line stays, so that line numbers do.
    return re.sub(r"^```\w* *$", "", text, flags=re.MULTILINE)


def json_object(text: str) -> str | None:
    """Return the text without its comment lines if it then opens as a JSON object does, and otherwise None."""
    text = re.sub(r"^[ \t]*(?://|#).*", "", text, flags=re.MULTILINE)
    return text if text.lstrip().startswith("{") else None


def parse_json(text: str, path: str | os.PathLike[str]) -> Any:
    """Return the JSON value in the text. `path` is for the messages."""
    try:
        return json.loads(text)
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a saved result; write it again") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}; write it again") from error
