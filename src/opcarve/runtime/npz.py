"""Reads inputs from NumPy's `.npz` and `.npy` files, and writes outputs to them. Wheels leave this module out."""

import logging
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np

from ..common.files import replacing
from ..common.paths import user_path
from ..errors import InputError, first_line
from .arrays import Array

log = logging.getLogger(__name__)

_REMEDY = "write it with numpy.savez(path, NAME=array)"
_FIRST_TWO_BYTES = b"PK", b"\x93N"
"""How a `.npz` and a `.npy` begin. NumPy takes any other file for a pickle, and says so misleadingly."""
_DAMAGE_ERRORS = (
    ValueError,
    EOFError,
    MemoryError,
    RuntimeError,  # An encrypted member, or a compression that zipfile lacks.
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def _load(path: str | os.PathLike[str]) -> dict[str, Array]:
    """Return a file's arrays by their stored names. A `.npy` holds `arr_0`, as `numpy.savez` would call it."""
    try:
        with user_path(path).open("rb") as file:
            if file.read(2) not in _FIRST_TWO_BYTES:
                state = "not a .npz or .npy file" if file.tell() else "empty"
                raise InputError(f"{path} is {state}; {_REMEDY}")
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            return {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}; check the path") from error
    except _DAMAGE_ERRORS as error:
        raise InputError(
            f"{path} is damaged or holds more than plain arrays ({first_line(error)}); {_REMEDY}"
        ) from error


def read_arrays(path: str | os.PathLike[str], names: Sequence[str]) -> dict[str, Array]:
    """Return a file's arrays by name. Those saved without names, and a lone `.npy`, take `names` in order."""
    arrays = _load(path)
    renamed = {f"arr_{index}": name for index, name in enumerate(names) if name not in arrays}
    for name in names:
        renamed[name] = name  # An input may itself be called `arr_0`.
    return {renamed.get(key, key): array for key, array in arrays.items()}


def read_inputs(path: str | os.PathLike[str], names: Sequence[str], tensors: Sequence[str]) -> dict[str, Array]:
    """Return a file's arrays by name. If all the model's `tensors` are there, drop any not in `names`, and warn."""
    arrays = read_arrays(path, names)
    extra = [key for key in arrays if key not in names]
    # Where an input is missing, an extra array is more likely its misspelling, which the caller then refuses by name.
    if extra and all(name in arrays for name in tensors):
        log.warning("ignoring %s in %s; the model's inputs are %s", ", ".join(extra), path, ", ".join(names))
        return {key: array for key, array in arrays.items() if key in names}
    return arrays


def write_outputs(path: str | os.PathLike[str], arrays: Mapping[str, Array]) -> None:
    """Write the arrays to a `.npz`, or the only one to a `.npy` if the path has that suffix."""
    is_npy = Path(path).suffix == ".npy"
    if is_npy and len(arrays) != 1:
        raise InputError(f"{path} can hold one array, and the model returns {len(arrays)}; name a .npz file")
    with replacing(path) as draft:
        if is_npy:
            np.save(draft, next(iter(arrays.values())))
            return
        # numpy.savez would take an output named `file` for its own argument.
        with zipfile.ZipFile(draft, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
