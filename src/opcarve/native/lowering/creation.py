"""Tensors made from sizes and numbers, numbers read from tensors, and checks."""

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
    exact = torch.float64 if out.dtype.is_floating_point else torch.int64
    return compute(
        out.shape, lambda i: (constant(start, exact) + count(i).to(exact) * constant(step, exact)).to(out.dtype)
    )


@lowers(aten.linspace)
def linspace(start: Buffer | Operand, end: Buffer | Operand, steps: Index, *, out: Result) -> Buffer:
    """As in eager, and unlike torch's decomposition, the ends take the result's type before the step is found."""
    exact = dtypes.computed_in(out.dtype) if out.dtype.is_floating_point else torch.float64
    first, last = (
        constant(item(each) if isinstance(each, Buffer) else each, out.dtype).to(exact) for each in (start, end)
    )
    step = (last - first) / count(steps - 1).to(exact)

    def element(i: Index) -> Value:
        rising, falling = first + step * count(i).to(exact), last - step * count(steps - 1 - i).to(exact)
        return where(ordered(steps, 1), first, where(ordered(steps // 2, i), falling, rising)).to(out.dtype)

    return compute(out.shape, element)


@lowers(prims.iota)
def iota(length: Operand, start: Operand, step: Operand, *, out: Result) -> Buffer:
    return arange(start, length, step, out=out)


@lowers(aten._local_scalar_dense.default)
def item(x: Buffer) -> Value:
    wide = torch.float64 if x.dtype.is_floating_point else torch.bool if x.dtype == torch.bool else torch.int64
    return x[(0,) * x.rank].to(wide)


@lowers(aten._assert_async.msg, aten._assert_scalar.default)
def check(condition: Buffer | Operand, message: str) -> None:
    holds = constant(item(condition) if isinstance(condition, Buffer) else condition, torch.bool)
    if added := re.fullmatch(r"Runtime assertion failed for expression (.*) on node '\w+'", message):
        message = f"a size or a number from the data breaks the condition {added[1]}"
    require(holds, message)
