"""Lowerings of cumulative sums, products and extremes."""

import operator
from collections.abc import Callable, Sequence
from functools import partial

import torch

from opcarve.native.ir import dtypes, views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, pinned_copy, update
from opcarve.native.ir.index import Index
from opcarve.native.ir.values import Combine, Value, apply, count, equal, is_nan, where
from opcarve.native.ir.views import axis_of, with_item
from opcarve.native.lowering.registry import Result, aten, lowers


def scan(x: Buffer, dim: int, step: Callable[[Value, Value], Value], dtype: torch.dtype) -> Buffer:
    """Replace each element by `step(the result before it, itself)`. As in eager, floats accumulate in float64."""
    rows = views.at_least_1d(views.convert(x, dtype))
    axis = axis_of(rows, dim)
    running = pinned_copy(rows, torch.float64 if dtype.is_floating_point else dtype)

    def advance(*previous: Index) -> tuple[Sequence[Index], Value]:
        current = with_item(previous, axis, previous[axis] + 1)
        return current, step(running[previous], running[current])

    if rows.count != 0:
        update(running, with_item(rows.shape, axis, rows.shape[axis] - 1), advance)
    return views.reshape(views.convert(running, dtype), x.shape)


def running_count(x: Buffer) -> Buffer:
    """Return the cumulative sum of a vector of bools or integers, in int64."""
    return scan(x, 0, operator.add, torch.int64)


def running_maximum(x: Buffer, dim: int) -> Buffer:
    return scan(x, dim, partial(apply, "maximum"), x.dtype)


@lowers(aten.cumsum.default)
def cumsum(x: Buffer, dim: int, *, out: Result) -> Buffer:
    return scan(x, dim, operator.add, out.dtype)


@lowers(aten.cumprod.default)
def cumprod(x: Buffer, dim: int, *, out: Result) -> Buffer:
    return scan(x, dim, operator.mul, out.dtype)


def _lower_running_extreme(combine: Combine, op: object) -> None:
    @lowers(op)
    def values_and_positions(x: Buffer, dim: int) -> list[Buffer]:
        """Of equal values, and of NaNs, the position of the latest is given."""
        best = scan(x, dim, partial(apply, combine), x.dtype)

        def position_if_best(*index: Index) -> Value:
            position = index[dim] if index else 0
            return where(equal(x[index], best[index]) | is_nan(x[index]), count(position), 0)

        return [best, running_maximum(compute(x.shape, position_if_best), dim)]


_lower_running_extreme("maximum", aten.cummax.default)
_lower_running_extreme("minimum", aten.cummin.default)


@lowers(aten.logcumsumexp.default, dtypes=dtypes.FLOATS)
def logcumsumexp(x: Buffer, dim: int, *, out: Result) -> Buffer:
    def log_add_exp(a: Value, b: Value) -> Value:
        smaller, larger = apply("minimum", a, b), apply("maximum", a, b)
        difference = where(equal(smaller, larger), 0, smaller - larger)  # Equal infinities would give NaN.
        return larger + apply("log1p", apply("exp", difference))

    return scan(x, dim, log_add_exp, out.dtype)
