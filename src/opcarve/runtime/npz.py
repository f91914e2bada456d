"""Inputs and outputs as NumPy's files."""

import logging
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opcarve.common.files import replacing, user_path
from opcarve.errors import InputError, first_line

log = logging.getLogger(__name__)

_REMEDY = "write it with numpy.savez(path, NAME=array)"


def read_arrays(path: str | os.PathLike[str], names: Sequence[str]) -> dict[str, NDArray[Any]]:
    """Arrays by name. Those saved without names, and a lone `.npy`, take the names of the inputs in order."""
    try:
        with user_path(path).open("rb") as file:
            if file.read(2) not in (b"PK", b"\x93N"):
                raise InputError(f"{path} is {'not a .npz or .npy file' if file.tell() else 'empty'}; {_REMEDY}")
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}; check the path") from error
    except (
        ValueError,
        EOFError,
        MemoryError,
        RuntimeError,  # An encrypted member, or a compression that zipfile lacks.
        TokenError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InputError(
            f"{path} is damaged or holds more than plain arrays ({first_line(error)}); {_REMEDY}"
        ) from error
    unnamed = {f"arr_{place}": name for place, name in enumerate(names) if name not in arrays}
    return {key if key in names else unnamed.get(key, key): array for key, array in arrays.items()}


def read_inputs(path: str | os.PathLike[str], names: Sequence[str], tensors: Sequence[str]) -> dict[str, NDArray[Any]]:
    """The arrays that are among `names`, with a warning of any others if all the model's `tensors` are there too."""
    arrays = read_arrays(path, names)
    # Where an input is missing, an extra array is more likely its misspelling, which the caller then refuses by name.
    if (extra := [key for key in arrays if key not in names]) and all(name in arrays for name in tensors):
        log.warning("ignoring %s in %s; the model's inputs are %s", ", ".join(extra), path, ", ".join(names))
        return {key: array for key, array in arrays.items() if key in names}
    return arrays


def write_outputs(path: str | os.PathLike[str], arrays: Mapping[str, NDArray[Any]]) -> None:
    """A `.npz`, or a `.npy` if the path says so. numpy.savez would take an output named `file` for its own argument."""
    single = Path(path).suffix == ".npy"
    if single and len(arrays) != 1:
        raise InputError(f"{path} can hold one array, and the model returns {len(arrays)}; name a .npz file")
    with replacing(path) as draft:
        if single:
            np.save(draft, next(iter(arrays.values())))
            return
        with zipfile.ZipFile(draft, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
