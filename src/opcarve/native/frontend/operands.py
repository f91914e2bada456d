"""Convert the interpreter's values, and the types that torch traced for them, to what lowerings take."""

from typing import Any

import torch

from opcarve.native.frontend.sizes import Sizes
from opcarve.native.ir import dtypes, pairs, views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import Unsupported
from opcarve.native.ir.constants import known
from opcarve.native.ir.pairs import Complex
from opcarve.native.ir.values import Value
from opcarve.native.lowering.registry import Result

SYMBOLIC_TYPES = torch.SymInt, torch.SymFloat, torch.SymBool


class Refused:
    """Stands for the result of a refused node whose type the IR lacks, so that later calls get verdicts too."""


def check_type(tensor: torch.Tensor) -> None:
    """Raise Unsupported unless the IR can hold a tensor of this device, layout and dtype."""
    if tensor.device.type != "cpu":
        raise Unsupported(f"a tensor is on {tensor.device.type}, not on the CPU")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Unsupported("sparse and nested tensors are not supported")
    if tensor.dtype not in dtypes.C_TYPES:
        raise Unsupported(f"{dtypes.name_of(tensor.dtype)} is not supported")


def traced_result(traced: torch.Tensor, sizes: Sizes, first_argument: Any = None) -> Result:
    """Return the shape and the dtype that torch traced for a tensor, in the IR's terms."""
    check_type(traced)
    return Result(tuple(sizes.index(size) for size in traced.shape), traced.dtype, first_argument)


def as_operand(value: Any, sizes: Sizes) -> Any:
    """Return a value as a lowering takes it: a tensor as a Buffer or a Complex, a symbol as an index or a Value."""
    if isinstance(value, Refused):
        raise Unsupported("its input has no native form")
    if isinstance(value, torch.Tensor):
        check_type(value)
        return pairs.known_pairs(value) if value.is_complex() else known(value)
    if isinstance(value, Buffer) and value.dtype.is_complex:
        return pairs.split(value)
    return sizes.scalar(value) if isinstance(value, SYMBOLIC_TYPES) else value


def _dtype_of(number: Any) -> torch.dtype:
    if isinstance(number, Value):
        return number.dtype
    if isinstance(number, bool):
        return torch.bool
    return torch.float64 if isinstance(number, float) else torch.int64


def as_buffer(value: Any, sizes: Sizes) -> Buffer:
    """Return a tensor or a number as one buffer, in which a complex number's parts lie side by side."""
    operand = as_operand(value, sizes)
    if isinstance(operand, Buffer):
        return operand
    if isinstance(operand, Complex):
        return pairs.joined(operand)
    return views.filled((), operand, _dtype_of(operand))
