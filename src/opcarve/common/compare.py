"""The one rule by which any runtime's result is compared with eager PyTorch's."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

RTOL = {"float64": 1e-9, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2, "complex64": 1e-4, "complex128": 1e-9}
"""The default relative tolerance of each dtype."""
_CHUNK_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class Difference:
    """The result of comparing one array with the expected one."""

    max_error: float
    """The largest absolute difference. It is infinite if shapes, dtypes, NaNs or infinities disagree."""
    problem: str | None
    """A description of what is outside the tolerance, or None if nothing is."""


def dtype_name(value: Any) -> str:
    """Return the dtype of a tensor or an array by its bare name, such as `float32`."""
    return str(value.dtype).removeprefix("torch.")


def as_array(value: Any) -> NDArray[Any]:
    """Return a tensor, an array or a number as an array. NumPy has no bfloat16, so that becomes float32."""
    if not hasattr(value, "detach"):
        return np.asarray(value)
    tensor = value.detach().resolve_conj().resolve_neg()
    if dtype_name(tensor) == "bfloat16":
        tensor = tensor.float()
    return np.asarray(tensor.numpy())


def typical_magnitude(values: NDArray[Any]) -> float:
    """Return the upper quartile of the finite, non-zero magnitudes, which neither outliers nor padding move."""
    magnitudes = np.abs(values[np.isfinite(values) & (values != 0)])
    if values.dtype.kind == "f":
        magnitudes = magnitudes[magnitudes < np.finfo(values.dtype).max / 4]  # Attention masks use the lowest float.
    return float(np.quantile(magnitudes, 0.75, method="lower")) if magnitudes.size else 0.0


def differing(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.bool_]:
    """Return where two arrays differ. NaN equals NaN."""
    return np.asarray((first != second) & ((first == first) | (second == second)))


def in_chunks(first: NDArray[Any], second: NDArray[Any]) -> Iterator[tuple[int, NDArray[Any], NDArray[Any]]]:
    """Yield flat parts of two arrays of one shape, with their offset, so that no large copy is made in float64."""
    first, second = first.reshape(-1), second.reshape(-1)
    for start in range(0, first.size, _CHUNK_ELEMENTS):
        yield start, first[start : start + _CHUNK_ELEMENTS], second[start : start + _CHUNK_ELEMENTS]


def _errors(
    got: NDArray[Any], want: NDArray[Any], rtol: float | None, atol: float | None
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Return the errors of elements that differ, and which of them are outside the tolerance."""
    with np.errstate(all="ignore"):
        wide = want.astype(np.complex128 if want.dtype.kind == "c" else np.float64)
        error = np.abs(got - wide)
        error[np.isnan(error)] = np.inf
        if want.dtype.kind not in "fc" or rtol is None or atol is None:
            return error, np.ones(error.size, dtype=bool)
        return error, np.isinf(error) | (error > atol + rtol * np.abs(wide))


def compare(actual: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None) -> Difference:
    """Compare element by element: integers exactly, NaN for NaN, and floats within `atol + rtol * |expected|`.

    `rtol` defaults by dtype. `atol` defaults to that default times the expected values' typical magnitude, since any
    fixed figure would pass everything in an output of 1e-9 and nothing in one of 1e9.
    """
    got, want = as_array(actual), as_array(expected)
    if got.shape != want.shape:
        return Difference(np.inf, f"shape {list(got.shape)}, but eager gives {list(want.shape)}")
    if got.dtype != want.dtype:
        return Difference(np.inf, f"dtype {got.dtype}, but eager gives {want.dtype}")
    if want.dtype.kind in "fc":
        # `want` has been widened if `expected` is a bfloat16 tensor, so it is `expected` that names the dtype.
        default_rtol = RTOL[dtype_name(expected if hasattr(expected, "dtype") else want)]
        rtol = default_rtol if rtol is None else rtol
        atol = default_rtol * typical_magnitude(want) if atol is None else atol
    max_error, wrong_count, worst_error, worst_offset = 0.0, 0, -1.0, 0
    for start, got_part, want_part in in_chunks(got, want):
        # Only the elements that differ are widened, since a call may leave most of a large input as it was.
        offsets = np.flatnonzero(differing(got_part, want_part))
        error, wrong = _errors(got_part[offsets], want_part[offsets], rtol, atol)
        max_error = max(max_error, float(error.max(initial=0.0)))
        wrong_count += int(wrong.sum())
        if wrong.any() and (largest := float(error[wrong].max())) > worst_error:
            worst_error, worst_offset = largest, start + offsets[np.where(wrong, error, -1).argmax()]
    if not wrong_count:
        return Difference(max_error, None)
    worst = tuple(int(index) for index in np.unravel_index(worst_offset, want.shape))
    count = f"{wrong_count} of {want.size} elements differ"
    return Difference(max_error, f"{count}; at {list(worst)} it is {got[worst]!s}, but eager gives {want[worst]!s}")
