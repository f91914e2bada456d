"""Reductions and scans."""

import math
from collections.abc import Callable, Sequence

import torch

from opcarve.native.ir import dtypes, views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, pinned_copy, update
from opcarve.native.ir.data_sizes import require_elements
from opcarve.native.ir.index import Index, flatten, product
from opcarve.native.ir.reductions import Dims, axes_of, mean_over, moments, over
from opcarve.native.ir.values import Combine, Value, apply, branch, count, equal, is_nan, reduce, where
from opcarve.native.ir.views import axis_of, with_item
from opcarve.native.lowering.registry import Result, aten, lowers, prims

_LEAST_EXACT_VARIANCE = 1e-30
"""Below it, squares that underflow in float32 may be a part of the sum that matters."""


def _as(result: Buffer, out: Result) -> Buffer:
    return views.reshape(views.convert(result, out.dtype), out.shape)


def _plain(combine: Combine, *ops: object) -> None:
    def lowering(x: Buffer, dims: Dims | torch.dtype = None, _keepdim: bool = False, *, out: Result) -> Buffer:
        axes = axes_of(x, None if isinstance(dims, torch.dtype) else dims)
        if combine in ("maximum", "minimum"):
            require_elements(product(x.shape[axis] for axis in axes))
        return _as(over(views.convert(x, out.dtype), axes, combine), out)

    lowers(*ops)(lowering)


_plain("add", aten.sum.default, aten.sum.dim_IntList)
_plain("mul", aten.prod.default, aten.prod.dim_int)
_plain("maximum", aten.amax, aten.max.default)
_plain("minimum", aten.amin, aten.min.default)


@lowers(prims.sum)
def sum_exactly_over(x: Buffer, dims: Sequence[int], *, out: Result) -> Buffer:
    return _as(over(x, sorted(dims), "add"), out)


@lowers(aten.any.default, aten.any.dim, aten.any.dims)
def any_(x: Buffer, dims: Dims = None, _keepdim: bool = False, *, out: Result) -> Buffer:
    return _as(over(views.convert(x, torch.bool), [] if dims == [] else axes_of(x, dims), "maximum"), out)


@lowers(aten._is_any_true)
def is_any_true(x: Buffer, *, out: Result) -> Buffer:
    return any_(x, None, out=out)


@lowers(aten._is_all_true)
def is_all_true(x: Buffer, *, out: Result) -> Buffer:
    """What `torch._check_tensor_all` asks."""
    return _as(over(x, axes_of(x, None), "minimum"), out)


@lowers(aten.mean.default, aten.mean.dim, dtypes=dtypes.FLOATS)
def mean(x: Buffer, dims: Dims | torch.dtype = None, _keepdim: bool = False, *, out: Result) -> Buffer:
    return _as(mean_over(views.convert(x, out.dtype), axes_of(x, None if isinstance(dims, torch.dtype) else dims)), out)


def _mean_and_variance(x: Buffer, dims: Dims, correction: float | None) -> tuple[Buffer, Buffer]:
    """The variance is in float64, as eager has it. Only rows whose squares leave float32's range are summed in that."""
    axes, correction = axes_of(x, dims), 1 if correction is None else correction
    centre, variance = moments(x, axes, correction)
    if variance.dtype == torch.float64:
        return centre, variance
    sizes, variance = [x.shape[axis] for axis in axes], pinned_copy(variance)
    freedom = apply("maximum", count(product(sizes)).to(torch.float64) - correction, 0)

    def element(*kept: Index) -> Value:
        def squared(*inner: Index) -> Value:
            index = [inner[axes.index(axis)] if axis in axes else kept[axis] for axis in range(x.rank)]
            deviation = x[index].to(torch.float64) - centre[kept].to(torch.float64)
            return deviation * deviation

        is_in_range = (variance[kept] > _LEAST_EXACT_VARIANCE) & (variance[kept] < math.inf)
        return branch(is_in_range, variance[kept].to(torch.float64), reduce("add", sizes, squared) / freedom)

    return centre, compute(variance.shape, element, pinned=True)


def _root(variance: Buffer) -> Buffer:
    return compute(variance.shape, lambda *index: apply("sqrt", variance[index]))


@lowers(aten.var_mean.correction, dtypes=dtypes.FLOATS)
def var_mean(x: Buffer, dims: Dims, correction: float | None, _keepdim: bool = False, *, out: Result) -> list[Buffer]:
    centre, variance = _mean_and_variance(x, dims, correction)
    return [_as(variance, out), _as(centre, out)]


@lowers(aten.var.correction, prims.var, dtypes=dtypes.FLOATS)
def var(x: Buffer, dims: Dims, correction: float | None, _keepdim: bool = False, *, out: Result) -> Buffer:
    return var_mean(x, dims, correction, out=out)[0]


@lowers(aten.std_mean.correction, dtypes=dtypes.FLOATS)
def std_mean(x: Buffer, dims: Dims, correction: float | None, _keepdim: bool = False, *, out: Result) -> list[Buffer]:
    centre, variance = _mean_and_variance(x, dims, correction)
    return [_as(_root(variance), out), _as(centre, out)]


@lowers(aten.std.correction, dtypes=dtypes.FLOATS)
def std(x: Buffer, dims: Dims, correction: float | None, _keepdim: bool = False, *, out: Result) -> Buffer:
    return std_mean(x, dims, correction, out=out)[0]


def _extreme(combine: Combine, with_values: object, positions_only: object) -> None:
    def both(x: Buffer, dim: int | None, _keepdim: bool, *, out: Result) -> list[Buffer]:
        axes = axes_of(x, dim)
        sizes = [x.shape[axis] for axis in axes]
        require_elements(product(sizes))
        best = over(x, axes, combine)

        def position(index: Sequence[Index]) -> Value:
            value = x[index].to(best.dtype)
            found = equal(value, views.broadcast(best, index)) | is_nan(value)
            return where(found, count(flatten([index[axis] for axis in axes], sizes)), product(sizes))

        return [_as(best, Result(out.shape, x.dtype)), views.reshape(over(x, axes, "minimum", position), out.shape)]

    def positions(x: Buffer, dim: int | None, keepdim: bool, *, out: Result) -> Buffer:
        return both(x, dim, keepdim, out=out)[1]

    lowers(with_values)(both)
    lowers(positions_only)(positions)


_extreme("maximum", aten.max.dim, aten.argmax)
_extreme("minimum", aten.min.dim, aten.argmin)


def scan(x: Buffer, dim: int, step: Callable[[Value, Value], Value], dtype: torch.dtype) -> Buffer:
    """Each element becomes `step(the one before, itself)`. As in eager, floats accumulate in float64."""
    rows = views.at_least_1d(views.convert(x, dtype))
    axis = axis_of(rows, dim)
    running = pinned_copy(rows, torch.float64 if dtype.is_floating_point else dtype)

    def advance(*before: Index) -> tuple[Sequence[Index], Value]:
        here = with_item(before, axis, before[axis] + 1)
        return here, step(running[before], running[here])

    if rows.count != 0:
        update(running, with_item(rows.shape, axis, rows.shape[axis] - 1), advance)
    return _as(running, Result(x.shape, dtype))


@lowers(aten.cumsum.default)
def cumsum(x: Buffer, dim: int, *, out: Result) -> Buffer:
    return scan(x, dim, lambda a, b: a + b, out.dtype)


@lowers(aten.cumprod.default)
def cumprod(x: Buffer, dim: int, *, out: Result) -> Buffer:
    return scan(x, dim, lambda a, b: a * b, out.dtype)


def _running_extreme(combine: Combine, op: object) -> None:
    @lowers(op)
    def lowering(x: Buffer, dim: int) -> list[Buffer]:
        """Of equal values, and of NaNs, the latest counts."""
        best = scan(x, dim, lambda a, b: apply(combine, a, b), x.dtype)

        def place(*at: Index) -> Value:
            return where(equal(x[at], best[at]) | is_nan(x[at]), count(at[dim] if at else 0), 0)

        return [best, scan(compute(x.shape, place), dim, lambda a, b: apply("maximum", a, b), torch.int64)]


_running_extreme("maximum", aten.cummax.default)
_running_extreme("minimum", aten.cummin.default)


@lowers(aten.logcumsumexp.default, dtypes=dtypes.FLOATS)
def logcumsumexp(x: Buffer, dim: int, *, out: Result) -> Buffer:
    def step(a: Value, b: Value) -> Value:
        least, most = apply("minimum", a, b), apply("maximum", a, b)
        # Equal infinities have no difference.
        return most + apply("log1p", apply("exp", where(equal(least, most), 0, least - most)))

    return scan(x, dim, step, out.dtype)
