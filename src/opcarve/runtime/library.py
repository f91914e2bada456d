"""A build's shared library, loaded from a private copy.

No later write to the file reaches the copy, and it runs even where the build's folder is mounted `noexec`.
"""

import ctypes
import hashlib
import io
import os
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from opcarve.errors import InputError
from opcarve.runtime.folder import damaged

Observer = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))

_POINTER, _TEXT, _INT, _SIZE = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int, ctypes.c_size_t
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "open_at_level": (_INT, _POINTER, _TEXT, _INT, _INT),
    "cpu_level": (_INT, _POINTER),
    "close": (None, _POINTER),
    "run_buffers": (_INT, _POINTER, _POINTER),
    "set_size": (_INT, _POINTER, _TEXT, ctypes.c_int64),
    "output_shape": (_INT, _POINTER, _TEXT, _POINTER, _POINTER),
    "reset": (_INT, _POINTER),
    "last_error": (_TEXT, _POINTER),
    "status_text": (_TEXT, _INT),
    "observe": (None, _POINTER, _POINTER, _POINTER),
    "identity": (_TEXT,),
}
_LATER_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "open_unchecked": (_INT, _POINTER, _TEXT, _INT, _INT),
    "verify_weights": (_INT, _POINTER),
    "run_entry": (_INT, _POINTER, _TEXT, _POINTER),
    "output": (_INT, _POINTER, _TEXT, _POINTER, _POINTER, _POINTER),
    "seed": (_INT, _POINTER, ctypes.c_uint64),
    "state_buffer": (_POINTER, _POINTER, _POINTER),
    "thread_pool": (_POINTER, _POINTER),
    "use_thread_pool": (_INT, _POINTER, _POINTER),
    "check_prompt": (_INT, _POINTER, _POINTER, _SIZE, _POINTER),
    "choose_token": (_INT, _POINTER, _POINTER, _POINTER, _SIZE, _SIZE, _POINTER, _POINTER, _POINTER),
}
"""What the libraries of earlier releases may lack. Only a build with outputs whose size depends on data has `output`,
and only one that generates has the last two."""

_LONGEST_MEMORY_FILE_NAME = 249
_loaded: dict[bytes, ctypes.CDLL] = {}
"""By the hash of the file. None is ever unloaded, since its threads may be serving another's contexts."""


def expected_elf_size(file: IO[bytes]) -> int | None:
    """How long an ELF file should be, since the loader maps a short one and dies on the first missing page."""
    header = file.read(64)
    if len(header) < 64 or not header.startswith(b"\x7fELF"):
        return None
    start, entry, count = struct.unpack_from("<Q10xHH", header, 40)  # Section headers come last.
    return int(start + entry * count)


def _load_through(file: IO[bytes], place: Path, code: bytes) -> ctypes.CDLL:
    file.write(code)
    file.flush()
    # dlopen answers a path that it has seen with the library that it loaded then, and descriptors' numbers recur.
    # Spelling the inode into the path, in separators that mean nothing, gives each copy a path of its own.
    spelling = "".join("./" if bit == "1" else ".//" for bit in f"{os.fstat(file.fileno()).st_ino:b}")
    return ctypes.CDLL(f"{place.parent}/{spelling}{place.name}")


def _load_from_memory(path: Path, code: bytes) -> ctypes.CDLL:
    """/proc/PID/maps shows the copy under the file's name."""
    with os.fdopen(os.memfd_create(os.fsdecode(bytes(path)[-_LONGEST_MEMORY_FILE_NAME:])), "wb") as file:
        # A debugger opens this path too, and would take "self" to be itself.
        return _load_through(file, Path("/proc/self/fd").resolve() / str(file.fileno()), code)


def _load_from_temporary_file(path: Path, code: bytes) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(suffix=f"-{path.name}") as file:
        return _load_through(file, Path(file.name), code)


def _load(path: Path, code: bytes) -> ctypes.CDLL:
    try:
        return _load_from_memory(path, code)
    except (AttributeError, OSError):  # Not Linux, no /proc, or a policy against running code from memory.
        return _load_from_temporary_file(path, code)


def open_library(folder: Path, name: str) -> dict[str, Callable[..., Any]]:
    """The C API's functions, by their names without the prefix."""
    path = folder.absolute() / f"lib{name}.so"
    try:
        code = path.read_bytes()
        if (expected_elf_size(io.BytesIO(code)) or 0) > len(code):
            raise damaged(folder, f"{path.name} is truncated")
        key = hashlib.sha256(code).digest()
        library = _loaded[key] = _loaded.get(key) or _load(path, code)
        later = {suffix: types for suffix, types in _LATER_PROTOTYPES.items() if hasattr(library, f"{name}_{suffix}")}
        functions: dict[str, Callable[..., Any]] = {}
        for suffix, (result, *parameters) in (_PROTOTYPES | later).items():
            functions[suffix] = function = library[f"{name}_{suffix}"]
            function.restype, function.argtypes = result, parameters
    except (OSError, AttributeError) as error:
        cause = getattr(error, "strerror", None) or str(error).rpartition(": ")[2]
        if "failed to map segment" in cause:
            raise InputError(
                f"this system lets {path} run neither from memory nor from {tempfile.gettempdir()}; "
                "set TMPDIR to a folder that is not mounted noexec"
            ) from error
        raise damaged(folder, f"{path.name} does not load ({cause})") from error
    return functions
