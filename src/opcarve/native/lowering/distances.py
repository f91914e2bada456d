"""Lowerings of the distances between rows."""

import math
from collections.abc import Callable

import torch

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute
from opcarve.native.ir.data_sizes import checked
from opcarve.native.ir.dtypes import FULL_FLOATS
from opcarve.native.ir.index import Index
from opcarve.native.ir.values import Value, apply, constant, count, equal, reduce
from opcarve.native.ir.views import broadcast
from opcarve.native.lowering.arithmetic import power
from opcarve.native.lowering.registry import Result, aten, lowers


def _norm(p: float, length: Index, difference: Callable[[Index], Value], dtype: torch.dtype) -> Value:
    """Return the p-norm of the vector whose elements `difference` gives."""
    if length == 0:
        return constant(0, dtype)
    if p == 0:
        return reduce("add", (length,), lambda k: (~equal(difference(k), 0)).to(dtype))
    if p == math.inf:
        return reduce("maximum", (length,), lambda k: apply("abs", difference(k)))
    total = reduce("add", (length,), lambda k: power(apply("abs", difference(k)), constant(p, dtype)))
    return power(total, constant(1 / p, dtype))


@lowers(aten._cdist_forward.default, dtypes=FULL_FLOATS)
def cdist(a: Buffer, b: Buffer, p: float, _compute_mode: int | None, *, out: Result) -> Buffer:
    def element(*index: Index) -> Value:
        *batch, i, j = index
        return _norm(p, a.shape[-1], lambda k: broadcast(a, (*batch, i, k)) - broadcast(b, (*batch, j, k)), a.dtype)

    return compute(out.shape, element)


@lowers(aten._pdist_forward.default, dtypes=FULL_FLOATS)
def pdist(x: Buffer, p: float, *, out: Result) -> Buffer:
    rows, length = x.shape

    def element(pair: Index) -> Value:
        # Counted from the end, the pairs form a triangle, whose row is the root of a quadratic.
        from_end = count(out.shape[0] - 1 - pair)
        triangle_row = ((apply("sqrt", (8 * from_end + 1).to(torch.float64)) - 1) / 2).to(torch.int64)
        row_start = apply("quotient", triangle_row * (triangle_row + 1), 2)
        i = checked(-triangle_row + (rows - 2), rows)
        j = checked(row_start - from_end + (rows - 1), rows)
        return _norm(p, length, lambda k: x[i, k] - x[j, k], x.dtype)

    return compute(out.shape, element)
