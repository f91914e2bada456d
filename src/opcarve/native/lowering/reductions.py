"""Lowerings of sums, products, means, variances and extremes over some axes."""

import math
from collections.abc import Sequence

import torch

from opcarve.native.ir import dtypes, views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, pinned_copy
from opcarve.native.ir.data_sizes import require_elements
from opcarve.native.ir.index import Index, product
from opcarve.native.ir.offsets import flatten
from opcarve.native.ir.reductions import Dims, axes_of, mean_over, merged_index, moments, over, term_count
from opcarve.native.ir.values import Combine, Value, apply, branch, count, equal, is_nan, reduce, where
from opcarve.native.lowering.registry import Result, aten, lowers, prims

_LEAST_EXACT_VARIANCE = 1e-30
"""Below this variance, squares that underflow in float32 may be a part of the sum that matters."""


def _as_result(reduced: Buffer, out: Result) -> Buffer:
    """Give a reduction the result's dtype, and drop the reduced axes unless the result keeps them."""
    return views.reshape(views.convert(reduced, out.dtype), out.shape)


def _reduced_axes(x: Buffer, dims: Dims | torch.dtype) -> list[int]:
    """Return the axes to reduce. An overload that reduces all of them has its `dtype` where others have `dim`."""
    return axes_of(x, None if isinstance(dims, torch.dtype) else dims)


def _lower_reduction(combine: Combine, *ops: object) -> None:
    @lowers(*ops)
    def reduction(x: Buffer, dims: Dims | torch.dtype = None, _keepdim: bool = False, *, out: Result) -> Buffer:
        axes = _reduced_axes(x, dims)
        if combine in ("maximum", "minimum"):
            require_elements(term_count(x, axes))
        return _as_result(over(views.convert(x, out.dtype), axes, combine), out)


_lower_reduction("add", aten.sum.default, aten.sum.dim_IntList)
_lower_reduction("mul", aten.prod.default, aten.prod.dim_int)
_lower_reduction("maximum", aten.amax, aten.max.default)
_lower_reduction("minimum", aten.amin, aten.min.default)


@lowers(prims.sum)
def prims_sum(x: Buffer, dims: Sequence[int], *, out: Result) -> Buffer:
    """Unlike ATen's sum, this reduces no axis if `dims` is empty."""
    return _as_result(over(x, sorted(dims), "add"), out)


@lowers(aten.any.default, aten.any.dim, aten.any.dims)
def any_(x: Buffer, dims: Dims = None, _keepdim: bool = False, *, out: Result) -> Buffer:
    axes = [] if dims == [] else axes_of(x, dims)
    return _as_result(over(views.convert(x, torch.bool), axes, "maximum"), out)


@lowers(aten._is_any_true)
def is_any_true(x: Buffer, *, out: Result) -> Buffer:
    return any_(x, None, out=out)


@lowers(aten._is_all_true)
def is_all_true(x: Buffer, *, out: Result) -> Buffer:
    """This is what `torch._check_tensor_all` calls."""
    return _as_result(over(x, axes_of(x, None), "minimum"), out)


@lowers(aten.mean.default, aten.mean.dim, dtypes=dtypes.FLOATS)
def mean(x: Buffer, dims: Dims | torch.dtype = None, _keepdim: bool = False, *, out: Result) -> Buffer:
    return _as_result(mean_over(views.convert(x, out.dtype), _reduced_axes(x, dims)), out)


def _mean_and_variance(x: Buffer, dims: Dims, correction: float | None) -> tuple[Buffer, Buffer]:
    """Return the mean, and the variance in float64, as eager has it.

    For speed, only the rows whose squares leave float32's range are summed again in float64.
    """
    axes = axes_of(x, dims)
    correction = 1 if correction is None else correction
    means, variances = moments(x, axes, correction)
    if variances.dtype == torch.float64:
        return means, variances
    variances = pinned_copy(variances)
    sizes = [x.shape[axis] for axis in axes]
    degrees_of_freedom = apply("maximum", count(product(sizes)).to(torch.float64) - correction, 0)

    def element(*kept: Index) -> Value:
        def squared_deviation(*inner: Index) -> Value:
            deviation = x[merged_index(kept, axes, inner)].to(torch.float64) - means[kept].to(torch.float64)
            return deviation * deviation

        is_in_range = (variances[kept] > _LEAST_EXACT_VARIANCE) & (variances[kept] < math.inf)
        recomputed = reduce("add", sizes, squared_deviation) / degrees_of_freedom
        return branch(is_in_range, variances[kept].to(torch.float64), recomputed)

    return means, compute(variances.shape, element, pinned=True)


@lowers(aten.var_mean.correction, dtypes=dtypes.FLOATS)
def var_mean(x: Buffer, dims: Dims, correction: float | None, _keepdim: bool = False, *, out: Result) -> list[Buffer]:
    means, variances = _mean_and_variance(x, dims, correction)
    return [_as_result(variances, out), _as_result(means, out)]


@lowers(aten.var.correction, prims.var, dtypes=dtypes.FLOATS)
def var(x: Buffer, dims: Dims, correction: float | None, _keepdim: bool = False, *, out: Result) -> Buffer:
    return var_mean(x, dims, correction, out=out)[0]


@lowers(aten.std_mean.correction, dtypes=dtypes.FLOATS)
def std_mean(x: Buffer, dims: Dims, correction: float | None, _keepdim: bool = False, *, out: Result) -> list[Buffer]:
    means, variances = _mean_and_variance(x, dims, correction)
    deviations = compute(variances.shape, lambda *index: apply("sqrt", variances[index]))
    return [_as_result(deviations, out), _as_result(means, out)]


@lowers(aten.std.correction, dtypes=dtypes.FLOATS)
def std(x: Buffer, dims: Dims, correction: float | None, _keepdim: bool = False, *, out: Result) -> Buffer:
    return std_mean(x, dims, correction, out=out)[0]


def _lower_extreme(combine: Combine, op_with_values: object, op_of_positions: object) -> None:
    """Declare `max` along an axis with `argmax`, or `min` with `argmin`. The first best element, or NaN, wins."""

    @lowers(op_with_values)
    def values_and_positions(x: Buffer, dim: int | None, _keepdim: bool, *, out: Result) -> list[Buffer]:
        axes = axes_of(x, dim)
        sizes = [x.shape[axis] for axis in axes]
        require_elements(product(sizes))
        best = over(x, axes, combine)

        def position_if_best(index: Sequence[Index]) -> Value:
            value = x[index].to(best.dtype)
            is_best = equal(value, views.broadcast(best, index)) | is_nan(value)
            return where(is_best, count(flatten([index[axis] for axis in axes], sizes)), product(sizes))

        values = _as_result(best, Result(out.shape, x.dtype))
        return [values, views.reshape(over(x, axes, "minimum", position_if_best), out.shape)]

    @lowers(op_of_positions)
    def positions(x: Buffer, dim: int | None, keepdim: bool, *, out: Result) -> Buffer:
        return values_and_positions(x, dim, keepdim, out=out)[1]


_lower_extreme("maximum", aten.max.dim, aten.argmax)
_lower_extreme("minimum", aten.min.dim, aten.argmin)
