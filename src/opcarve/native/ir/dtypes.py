"""The element types that the compiler takes."""

import numpy as np
import torch

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.float16: "uint16_t",
    torch.bfloat16: "uint16_t",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.int16: "int16_t",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
    torch.bool: "bool",
    torch.complex64: "oc_complex64",
    torch.complex128: "oc_complex128",
}
"""The C type in which each dtype is stored."""

DOUBLE = torch.float64
HALVES = frozenset({torch.float16, torch.bfloat16})
FULL_FLOATS = frozenset({torch.float32, torch.float64})
FLOATS = HALVES | FULL_FLOATS
COMPLEX = frozenset({torch.complex64, torch.complex128})
"""These are only stored. Arithmetic works on their parts, as `pairs.py` splits them."""
INTEGRAL = frozenset(C_TYPES) - FLOATS - COMPLEX
ALL = FLOATS | INTEGRAL


def computed_in(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which arithmetic on `dtype` is done. The 16-bit floats are only stored."""
    return torch.float32 if dtype in HALVES else dtype


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def extremes(dtype: torch.dtype) -> tuple[float, float]:
    """Return a dtype's lowest and highest value, which are the infinities for floats."""
    if dtype.is_floating_point:
        return -torch.inf, torch.inf
    return (False, True) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor as integers of the same size, in which NaN equals itself and -0.0 is not 0.0."""
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def bytes_of(tensor: torch.Tensor) -> np.ndarray:
    """Return a copy of a tensor's bytes, in row-major order."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach().resolve_conj().resolve_neg())
    return copy.view(-1).view(torch.uint8).numpy()
