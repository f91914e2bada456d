"""Reads a text file as people save it, and refuses quickly one that is too large or too deep."""

import json
import os
import re
from typing import Any

from opcarve.common.files import user_path
from opcarve.errors import InputError

MAX_BYTES = 64 << 20


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, with `\\n` line ends."""
    try:
        with user_path(path).open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}; check the path") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_BYTES >> 20} MiB; give an operator list or a snapshot")
    text = data.decode(json.detect_encoding(data), errors="replace").rstrip("\x1a")
    if re.search(r"[\x00-\x08]", text):
        raise InputError(f"{path} is not a text file; give an operator list or a snapshot")
    if not text.strip():
        raise InputError(f"{path} is empty; write it again")
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").replace("\xa0", " ")
    # A fence comes along when a list is copied from Markdown. Its line stays, so that line numbers do.
    return re.sub(r"^```\w* *$", "", text, flags=re.MULTILINE)


def json_object(text: str) -> str | None:
    """The text without its comment lines, if it then opens as a JSON object does."""
    text = re.sub(r"^[ \t]*(?://|#).*", "", text, flags=re.MULTILINE)
    return text if text.lstrip().startswith("{") else None


def parse_json(text: str, path: str | os.PathLike[str]) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a saved result; write it again") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}; write it again") from error
