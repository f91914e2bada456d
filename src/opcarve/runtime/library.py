"""Loads a build's shared library from a private copy, and declares its C API to ctypes.

No later write to the file reaches the copy, and it runs even where the build's folder is mounted `noexec`.
"""

import ctypes
import hashlib
import io
import os
import struct
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

from ..errors import InputError
from .folder import damaged

Functions = Mapping[str, Callable[..., Any]]
"""The functions of a library's C API, by their names without the build's prefix."""

Observer = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))
"""The C type of the callback that `observe` takes: the user's pointer, the step, and the step's buffers."""

_POINTER = ctypes.c_void_p
_TEXT = ctypes.c_char_p
_INT = ctypes.c_int
_SIZE = ctypes.c_size_t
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
"""The result type and then the parameter types of each function that every library has."""
_OPTIONAL_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    # The libraries of earlier releases may lack these.
    "open_unchecked": (_INT, _POINTER, _TEXT, _INT, _INT),
    "verify_weights": (_INT, _POINTER),
    "weights_checksum": (ctypes.c_uint32, _POINTER),
    "run_entry": (_INT, _POINTER, _TEXT, _POINTER),
    "seed": (_INT, _POINTER, ctypes.c_uint64),
    "state_buffer": (_POINTER, _POINTER, _POINTER),
    "thread_pool": (_POINTER, _POINTER),
    "use_thread_pool": (_INT, _POINTER, _POINTER),
    # Only a build with data-dependent outputs has this.
    "output": (_INT, _POINTER, _TEXT, _POINTER, _POINTER, _POINTER),
    # Only a build that generates tokens has these, and `check_prompt` only one of an earlier release.
    "check_request": (_INT, _POINTER, _POINTER, _POINTER, _SIZE),
    "submit": (_INT, _POINTER, _POINTER, _POINTER, _POINTER),
    "step": (_INT, _POINTER, _POINTER),
    "read": (_INT, _POINTER, _POINTER, _SIZE, _POINTER),
    "resume": (_INT, _POINTER, _POINTER),
    "pause": (_INT, _POINTER, _POINTER, ctypes.c_bool),
    "release": (_INT, _POINTER, _POINTER),
    "set_limits": (_INT, _POINTER, _POINTER),
    "choose_token": (_INT, _POINTER, _POINTER, _POINTER, _SIZE, _SIZE, _POINTER, _POINTER, _POINTER),
    "check_prompt": (_INT, _POINTER, _POINTER, _SIZE, _POINTER),
}

_ELF_HEADER = struct.Struct("<4s36xQ10xHH2x")
"""A 64-bit ELF header, of which the magic, and the offset, size and count of the section headers are read."""
_MAX_MEMFD_NAME_BYTES = 249
_loaded: dict[bytes, ctypes.CDLL] = {}
"""The loaded libraries by SHA-256. None is ever unloaded, since its threads may be serving another library."""


def expected_elf_size(file: IO[bytes]) -> int | None:
    """Return how many bytes an ELF file should have, or None if it is not one.

    The system's loader maps a truncated library, and the process then dies on the first missing page.
    """
    header = file.read(_ELF_HEADER.size)
    if len(header) < _ELF_HEADER.size:
        return None
    magic, sections_offset, section_header_bytes, section_count = _ELF_HEADER.unpack(header)
    if magic != b"\x7fELF":
        return None
    return int(sections_offset + section_header_bytes * section_count)  # The section headers come last.


def _write_and_load(file: IO[bytes], file_path: Path, code: bytes) -> ctypes.CDLL:
    """Write the library to an open file, and load it through that file's path."""
    file.write(code)
    file.flush()
    # dlopen answers a path that it has seen with the library that it loaded then, and descriptor numbers recur.
    # So each copy gets a path of its own: its inode number, in binary, as separators that change nothing.
    inode_bits = f"{os.fstat(file.fileno()).st_ino:b}"
    separators = "".join("./" if bit == "1" else ".//" for bit in inode_bits)
    return ctypes.CDLL(f"{file_path.parent}/{separators}{file_path.name}")


def _load_from_memory(path: Path, code: bytes) -> ctypes.CDLL:
    """Load the library from an anonymous file, which /proc/PID/maps shows under the original's path."""
    label = os.fsdecode(bytes(path)[-_MAX_MEMFD_NAME_BYTES:])
    with os.fdopen(os.memfd_create(label), "wb") as file:
        # A debugger opens this path too, and would take "self" to mean itself.
        descriptors = Path("/proc/self/fd").resolve()
        return _write_and_load(file, descriptors / str(file.fileno()), code)


def _load_from_temporary_file(path: Path, code: bytes) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(suffix=f"-{path.name}") as file:
        return _write_and_load(file, Path(file.name), code)


def _load_once(path: Path, code: bytes) -> ctypes.CDLL:
    """Return the library with this machine code, loading it unless this process has done so already."""
    key = hashlib.sha256(code).digest()
    if key not in _loaded:
        try:
            _loaded[key] = _load_from_memory(path, code)
        except (AttributeError, OSError):  # Not Linux, no /proc, or a policy against running code from memory.
            _loaded[key] = _load_from_temporary_file(path, code)
    return _loaded[key]


def _declare_functions(library: ctypes.CDLL, prefix: str) -> Functions:
    """Return the C API with its ctypes prototypes. A missing function that is not optional is an AttributeError."""
    optional = {name: types for name, types in _OPTIONAL_PROTOTYPES.items() if hasattr(library, f"{prefix}_{name}")}
    functions = {}
    for name, (result_type, *parameter_types) in (_PROTOTYPES | optional).items():
        function = library[f"{prefix}_{name}"]
        function.restype = result_type
        function.argtypes = parameter_types
        functions[name] = function
    return functions


def open_library(folder: Path, name: str) -> Functions:
    """Load the library of the build called `name`, and return its C API."""
    path = folder.absolute() / f"lib{name}.so"
    try:
        code = path.read_bytes()
        expected_size = expected_elf_size(io.BytesIO(code))
        if expected_size is not None and expected_size > len(code):
            raise damaged(folder, f"{path.name} is truncated")
        return _declare_functions(_load_once(path, code), name)
    except (OSError, AttributeError) as error:
        # dlopen's message starts with the private copy's path, which means nothing to the user.
        cause = getattr(error, "strerror", None) or str(error).rpartition(": ")[2]
        if "failed to map segment" in cause:
            raise InputError(
                f"this system lets {path} run neither from memory nor from {tempfile.gettempdir()}; "
                "set TMPDIR to a folder that is not mounted noexec"
            ) from error
        raise damaged(folder, f"{path.name} does not load ({cause})") from error
