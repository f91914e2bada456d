"""The one rule by which any runtime's result is held against eager PyTorch's."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

RTOL = {"float64": 1e-9, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2, "complex64": 1e-4, "complex128": 1e-9}


@dataclass(frozen=True)
class Difference:
    max_error: float
    """The largest absolute difference; infinite where shapes, NaNs or infinities disagree."""
    problem: str | None
    """What is outside the tolerance, or None."""


def dtype_name(value: Any) -> str:
    return str(value.dtype).removeprefix("torch.")


def as_array(value: Any) -> NDArray[Any]:
    """A tensor, array or number as an array. NumPy has no bfloat16, so that becomes float32."""
    if hasattr(value, "detach"):
        value = value.detach().resolve_conj().resolve_neg()
        value = (value.float() if dtype_name(value) == "bfloat16" else value).numpy()
    return np.asarray(value)


def typical_magnitude(values: NDArray[Any]) -> float:
    """The upper quartile of the finite, non-zero magnitudes: neither outliers nor padding move it."""
    magnitudes = np.abs(values[np.isfinite(values) & (values != 0)])
    if values.dtype.kind == "f":
        magnitudes = magnitudes[magnitudes < np.finfo(values.dtype).max / 4]  # Masks use the lowest float.
    return float(np.quantile(magnitudes, 0.75, method="lower")) if magnitudes.size else 0.0


def compare(actual: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None) -> Difference:
    """Compare element by element: integers exactly, NaN for NaN, floats within `atol + rtol * |expected|`.

    `rtol` defaults by dtype. `atol` defaults to the same fraction of the expected values' typical magnitude,
    since any fixed figure would pass everything in an output of 1e-9 and nothing in one of 1e9.
    """
    got, want = as_array(actual), as_array(expected)
    if got.shape != want.shape:
        return Difference(np.inf, f"shape {list(got.shape)}, but eager gives {list(want.shape)}")
    if got.dtype != want.dtype:
        return Difference(np.inf, f"dtype {got.dtype}, but eager gives {want.dtype}")
    wide = np.complex128 if want.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        same = (got == want) | ((got != got) & (want != want))
        error = np.where(same, 0.0, np.abs(np.subtract(got, want, dtype=wide)))
        error = np.where(np.isnan(error), np.inf, error)
        wrong = ~same
        if want.dtype.kind in "fc":
            default = RTOL[dtype_name(expected if hasattr(expected, "dtype") else want)]
            floor = default * typical_magnitude(want) if atol is None else atol
            allowed = floor + (default if rtol is None else rtol) * np.abs(want.astype(wide))
            wrong &= np.isinf(error) | (error > allowed)
    largest = float(error.max(initial=0.0))
    if not wrong.any():
        return Difference(largest, None)
    worst = tuple(int(i) for i in np.unravel_index(np.where(wrong, error, -1).argmax(), want.shape))
    count = f"{int(wrong.sum())} of {want.size} elements differ"
    return Difference(largest, f"{count}; at {list(worst)} it is {got[worst]!s}, but eager gives {want[worst]!s}")
