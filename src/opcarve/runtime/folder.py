"""A build folder's manifest."""

import json
import os
import platform
from pathlib import Path
from typing import Any

from opcarve.common.records import manifest
from opcarve.errors import InputError, first_line

MAX_MANIFEST_BYTES = 256 << 20


def this_machine() -> str:
    """As `--target` would name it."""
    return f"{platform.machine()}-{platform.system().lower()}"


def damaged(folder: Path, cause: str) -> InputError:
    return InputError(f"the build in {folder} is damaged: {cause}; build or copy it again")


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / manifest.FILE
    if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a name that is too long.
        state = "is not a build folder" if os.path.lexists(folder) else "does not exist"
        raise InputError(f"{folder} {state}; give a folder that `opcarve build` wrote")
    try:
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise damaged(folder, f"{manifest.FILE} is past the limit of 256 MiB")
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(folder, f"{manifest.FILE} cannot be read ({first_line(error)})") from error
    if not isinstance(document, dict) or document.get("kind") != manifest.KIND:
        raise InputError(f"{folder} is not a build folder; give a folder that `opcarve build` wrote")
    if document.get("format") not in range(1, manifest.FORMAT + 1):
        raise InputError(
            f"{path} has format {document.get('format')}, which this release does not read; upgrade opcarve"
        )
    if not isinstance(document.get("name"), str) or not document["name"].isidentifier():
        raise damaged(folder, f"{manifest.FILE} has no valid name")
    return document
