"""A build folder's manifest and library."""

import ctypes
import json
import os
import platform
import struct
from pathlib import Path
from typing import IO, Any

from opcarve.errors import InputError, first_line
from opcarve.records import manifest

MAX_MANIFEST_BYTES = 256 << 20

Observer = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))

_POINTER, _TEXT, _INT = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "open_at_level": (_INT, _POINTER, _TEXT, _INT, _INT),
    "cpu_level": (_INT, _POINTER),
    "close": (None, _POINTER),
    "run_buffers": (_INT, _POINTER, _POINTER),
    "run_entry": (_INT, _POINTER, _TEXT, _POINTER),
    "set_size": (_INT, _POINTER, _TEXT, ctypes.c_int64),
    "output_shape": (_INT, _POINTER, _TEXT, _POINTER, _POINTER),
    "reset": (_INT, _POINTER),
    "last_error": (_TEXT, _POINTER),
    "status_text": (_TEXT, _INT),
    "observe": (None, _POINTER, _POINTER, _POINTER),
    "identity": (_TEXT,),
}
_LATER = {"run_entry"}
"""What the libraries of the first release lack."""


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


def library_length(file: IO[bytes]) -> int | None:
    """How long an ELF file should be, since the loader maps a short one and dies on the first missing page."""
    header = file.read(64)
    if len(header) < 64 or not header.startswith(b"\x7fELF"):
        return None
    start, entry, count = struct.unpack_from("<Q10xHH", header, 40)  # Section headers come last.
    return int(start + entry * count)


def open_library(folder: Path, name: str) -> dict[str, Any]:
    """The C API's functions, by their names without the prefix."""
    path = folder.absolute() / f"lib{name}.so"
    try:
        with path.open("rb") as file:
            if (library_length(file) or 0) > path.stat().st_size:
                raise damaged(folder, f"{path.name} is truncated")
        # dlopen answers a path that it has seen with the library that it loaded then, even after a rebuild.
        # Spelling the inode into the path, in separators that mean nothing, gives each file a path of its own.
        spelling = "".join("./" if bit == "1" else ".//" for bit in f"{path.stat().st_ino:b}")
        library = ctypes.CDLL(f"{path.parent}/{spelling}{path.name}")
        present = [each for each in _PROTOTYPES if each not in _LATER or hasattr(library, f"{name}_{each}")]
        functions = {suffix: library[f"{name}_{suffix}"] for suffix in present}
    except (OSError, AttributeError) as error:
        cause = getattr(error, "strerror", None) or str(error).rpartition(f"{path.name}: ")[2]
        raise damaged(folder, f"{path.name} does not load ({cause})") from error
    for suffix, function in functions.items():
        function.restype, *function.argtypes = _PROTOTYPES[suffix]
    return functions
