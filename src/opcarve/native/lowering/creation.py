"""Lowerings that make tensors from sizes and numbers, read numbers from tensors, and check assertions."""

import re
from typing import Any

import torch

from opcarve.native.ir import dtypes, views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute
from opcarve.native.ir.data_sizes import require
from opcarve.native.ir.index import Index
from opcarve.native.ir.values import Operand, Value, constant, count, ordered, where
from opcarve.native.lowering.registry import Result, aten, lowers, prims


@lowers(aten.full.default, aten.full_like, aten.fill.Scalar)
def full(_like: Any, value: Operand, *, out: Result) -> Buffer:
    return views.filled(out.shape, value, out.dtype)


@lowers(aten.scalar_tensor)
def scalar_tensor(value: Operand, *, out: Result) -> Buffer:
    return views.filled((), value, out.dtype)


@lowers(aten.empty.memory_format, aten.empty_strided, aten.empty_permuted)
def empty(_size: Any, _arrangement: Any, *, out: Result) -> Buffer:
    return views.filled(out.shape, 0, out.dtype)


@lowers(aten.arange.start_step)
def arange(start: Operand, _end: Operand, step: Operand, *, out: Result) -> Buffer:
    wide = torch.float64 if out.dtype.is_floating_point else torch.int64

    def element(i: Index) -> Value:
        return (constant(start, wide) + count(i).to(wide) * constant(step, wide)).to(out.dtype)

    return compute(out.shape, element)


def _as_number(operand: Buffer | Operand, dtype: torch.dtype) -> Value:
    """Return a number, or the one element of a tensor, in `dtype`."""
    return constant(item(operand) if isinstance(operand, Buffer) else operand, dtype)


@lowers(aten.linspace)
def linspace(start: Buffer | Operand, end: Buffer | Operand, steps: Index, *, out: Result) -> Buffer:
    """As in eager, and unlike torch's decomposition, the ends take the result's dtype before the step is found."""
    dtype = dtypes.computed_in(out.dtype) if out.dtype.is_floating_point else torch.float64
    first = _as_number(start, out.dtype).to(dtype)
    last = _as_number(end, out.dtype).to(dtype)
    step = (last - first) / count(steps - 1).to(dtype)

    def element(i: Index) -> Value:
        # Each half is counted from its own end, so that both ends are exact.
        from_first = first + step * count(i).to(dtype)
        from_last = last - step * count(steps - 1 - i).to(dtype)
        return where(ordered(steps, 1), first, where(ordered(steps // 2, i), from_last, from_first)).to(out.dtype)

    return compute(out.shape, element)


@lowers(prims.iota)
def iota(length: Operand, start: Operand, step: Operand, *, out: Result) -> Buffer:
    return arange(start, length, step, out=out)


@lowers(aten._local_scalar_dense.default)
def item(x: Buffer) -> Value:
    """Read a tensor's one element as Python holds it: a bool, an int64 or a float64."""
    element = x[(0,) * x.rank]
    if x.dtype == torch.bool:
        return element
    return element.to(torch.float64 if x.dtype.is_floating_point else torch.int64)


@lowers(aten._assert_async.msg, aten._assert_scalar.default)
def check(condition: Buffer | Operand, message: str) -> None:
    # The assertions that export adds name a node of the graph, which means nothing to a user.
    if from_export := re.fullmatch(r"Runtime assertion failed for expression (.*) on node '\w+'", message):
        message = f"a size or a number from the data breaks the condition {from_export[1]}"
    require(_as_number(condition, torch.bool), message)
