"""Reads a build folder's manifest."""

import json
import os
import platform
from pathlib import Path
from typing import Any

from ..common.records import manifest as manifest_file
from ..errors import InputError, first_line
from .upgrade import upgrade_manifest

MAX_MANIFEST_BYTES = 256 << 20


def this_machine() -> str:
    """Return the name that `--target` has for this machine, such as `x86_64-linux`."""
    return f"{platform.machine()}-{platform.system().lower()}"


def damaged(folder: Path, cause: str) -> InputError:
    """Return the error for a build whose files are not as they were written."""
    return InputError(f"the build in {folder} is damaged: {cause}; build or copy it again")


def _not_a_build(folder: Path) -> InputError:
    state = "is not a build folder" if os.path.lexists(folder) else "does not exist"
    return InputError(f"{folder} {state}; give a folder that `opcarve build` wrote")


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return a build's manifest in its present form. Only its kind, its format and its name have been checked."""
    path = folder / manifest_file.FILE
    if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a name that is too long.
        raise _not_a_build(folder)
    try:
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise damaged(folder, f"{path.name} is past the limit of {MAX_MANIFEST_BYTES >> 20} MiB")
        stored = json.loads(path.read_bytes())
    except InputError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(folder, f"{path.name} cannot be read ({first_line(error)})") from error
    if not isinstance(stored, dict) or stored.get("kind") != manifest_file.KIND:
        raise _not_a_build(folder)
    manifest = upgrade_manifest(stored, path, this_machine())
    name = manifest.get("name")
    if not isinstance(name, str) or not name.isidentifier():
        raise damaged(folder, f"{path.name} has no valid name")
    return manifest
