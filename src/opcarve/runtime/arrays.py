"""Converts a caller's tensors, arrays and numbers to arrays that C can read, and writes changed inputs back."""

import ctypes
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..common.compare import as_array, dtype_name
from ..errors import InputError, first_line

Array = NDArray[Any]

_ALLOWED_ROUNDINGS = ("float64", "float32"), ("complex128", "complex64")
_MAX_OVERLAP_STEPS = 100_000
"""Deciding whether two strided arrays share an element is NP-hard. Past this many steps, they are assumed to."""


def address(array: Array) -> int:
    """Return the address of a contiguous array's first element."""
    try:
        # This takes a third of the time of `array.ctypes`, but refuses an array that is empty or read-only.
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return array.ctypes.data


def _may_cast(array: Array, dtype: np.dtype[Any], *, has_dtype: bool) -> bool:
    """Return whether a cast loses nothing, but for float64 rounded to float32, or Python's numbers to any float."""
    is_integer = array.dtype.kind in "iu"
    if is_integer and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return array.size == 0 or (limits.min <= int(array.min()) and int(array.max()) <= limits.max)
    if not has_dtype:
        return np.can_cast(array.dtype, dtype, "same_kind")
    if is_integer and array.dtype.itemsize == 8:  # NumPy calls their cast to float64 safe, though it rounds.
        return False
    return np.can_cast(array.dtype, dtype, "safe") or (array.dtype.name, dtype.name) in _ALLOWED_ROUNDINGS


def _cast(name: str, array: Array, dtype: np.dtype[Any], *, has_dtype: bool) -> Array:
    """Return the input `name` in the model's dtype. `has_dtype` is false if it was given as Python's numbers."""
    if not _may_cast(array, dtype, has_dtype=has_dtype):
        raise InputError(f"the input {name} has dtype {array.dtype}, not {dtype}; convert it with astype")
    with np.errstate(over="ignore"):
        return array.astype(dtype)


def _convert(name: str, value: Any, dtype: np.dtype[Any]) -> Array:
    try:
        return as_array(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"the input {name} is not an array ({first_line(error)}); pass one of {dtype}") from error


def readable(name: str, value: Any, dtype: np.dtype[Any]) -> Array:
    """Return the input `name` as a contiguous, aligned array of `dtype`, without a copy where that is possible."""
    try:
        array: Array = value if type(value) is np.ndarray else value.numpy()
    except (AttributeError, TypeError, RuntimeError):  # Not a tensor, or one that NumPy cannot view as it is.
        array = _convert(name, value, dtype)
    if array.dtype != dtype:
        array = _cast(name, array, dtype, has_dtype=hasattr(value, "dtype"))
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else np.array(array, order="C")


def _view_memory(value: Any) -> Array:
    """Return an array over a value's own memory. `as_array` alone would copy a bfloat16 tensor."""
    if hasattr(value, "detach") and dtype_name(value) == "bfloat16":
        value = value.detach().view(sys.modules["torch"].int16)
    return as_array(value)


def _overlap(first: Any, second: Any) -> bool:
    """Return whether two arrays or tensors have an element in the same memory."""
    try:
        return np.shares_memory(_view_memory(first), _view_memory(second), max_work=_MAX_OVERLAP_STEPS)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def require_writable(name: str, inputs: Mapping[str, Any], dtype: np.dtype[Any]) -> None:
    """Refuse an input that the model writes to, if the write cannot have the effect that it has in eager PyTorch."""
    array = as_array(inputs[name])
    if not array.flags.writeable:
        raise InputError(f"the model writes to its input {name}, which is read-only; pass a copy")
    if not np.can_cast(dtype, array.dtype, "safe"):
        raise InputError(f"the model writes {dtype} to its input {name}, which has dtype {array.dtype}; convert it")
    for other_name, value in inputs.items():
        if other_name != name and _overlap(inputs[name], value):
            raise InputError(
                f"the model writes to its input {name}, which shares memory with the input {other_name}; "
                "pass a copy of one"
            )


def write_back(target: Any, array: Array) -> None:
    """Copy what the model wrote into the caller's tensor or array. Any other value, such as a list, is left alone."""
    if hasattr(target, "copy_"):
        target.detach().copy_(target.new_tensor(array))
    elif isinstance(target, np.ndarray):
        target[...] = array
