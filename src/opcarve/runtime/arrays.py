"""What a caller gives as an input, made into an array that C can read."""

import ctypes
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opcarve.common.compare import as_array, dtype_name
from opcarve.errors import InputError, first_line

Array = NDArray[Any]

_ROUNDED = ("float64", "float32"), ("complex128", "complex64")
_OVERLAP_EFFORT = 100_000
"""Whether two strided arrays share an element is a hard problem. Past this many steps, they are taken to."""


def address(array: Array) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]  # A third of the time of `.ctypes`.
    except (TypeError, ValueError):
        return array.ctypes.data


def _may_cast(array: Array, dtype: np.dtype[Any], *, has_dtype: bool) -> bool:
    """Nothing may be lost, except that float64 rounds to float32, and Python's numbers to any float."""
    if array.dtype.kind in "iu" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return array.size == 0 or (limits.min <= int(array.min()) and int(array.max()) <= limits.max)
    if not has_dtype:
        return np.can_cast(array.dtype, dtype, "same_kind")
    if array.dtype.itemsize == 8 and array.dtype.kind in "iu":  # NumPy counts these as safe in float64.
        return False
    return np.can_cast(array.dtype, dtype, "safe") or (array.dtype.name, dtype.name) in _ROUNDED


def cast(name: str, value: Any, array: Array, dtype: np.dtype[Any]) -> Array:
    """`array`, which holds the `value` of the input `name`, in the dtype that the model takes."""
    if not _may_cast(array, dtype, has_dtype=hasattr(value, "dtype")):
        raise InputError(f"the input {name} has dtype {array.dtype}, not {dtype}; convert it with astype")
    with np.errstate(over="ignore"):
        return array.astype(dtype)


def _converted(name: str, value: Any, dtype: np.dtype[Any]) -> Array:
    try:
        return as_array(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"the input {name} is not an array ({first_line(error)}); pass one of {dtype}") from error


def readable(name: str, value: Any, dtype: np.dtype[Any]) -> Array:
    """Contiguous, aligned and of `dtype`. It is the caller's own memory wherever that will do."""
    try:
        array: Array = value if type(value) is np.ndarray else value.numpy()
    except (AttributeError, TypeError, RuntimeError):  # Not a tensor, or one that NumPy cannot view as it is.
        array = _converted(name, value, dtype)
    if array.dtype != dtype:
        array = cast(name, value, array, dtype)
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else np.array(array, order="C")


def _memory(value: Any) -> Array:
    """An array over the very memory of a value."""
    if hasattr(value, "detach") and dtype_name(value) == "bfloat16":
        value = value.detach().view(sys.modules["torch"].int16)
    return as_array(value)


def _overlap(first: Any, second: Any) -> bool:
    """Whether two arrays or tensors have an element in the same memory."""
    try:
        return np.shares_memory(_memory(first), _memory(second), max_work=_OVERLAP_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def require_writable(name: str, inputs: Mapping[str, Any], dtype: np.dtype[Any]) -> None:
    """Refuse an input to which the model's writes cannot go as they would in eager."""
    array = as_array(inputs[name])
    if not array.flags.writeable:
        raise InputError(f"the model writes to its input {name}, which is read-only; pass a copy")
    if not np.can_cast(dtype, array.dtype, "safe"):
        raise InputError(f"the model writes {dtype} to its input {name}, which has dtype {array.dtype}; convert it")
    for other, value in inputs.items():
        if other != name and _overlap(inputs[name], value):
            raise InputError(
                f"the model writes to its input {name}, which shares memory with the input {other}; pass a copy of one"
            )


def write_back(target: Any, array: Array) -> None:
    if hasattr(target, "copy_"):
        target.detach().copy_(target.new_tensor(array))
    elif isinstance(target, np.ndarray):
        target[...] = array
