"""Softmax and the norms."""

from collections.abc import Sequence

import torch

from opcarve.native.frontend.constants import known
from opcarve.native.ir import dtypes, views
from opcarve.native.ir.dtypes import FLOATS
from opcarve.native.ir.index import Index, product
from opcarve.native.ir.program import Buffer, Unsupported, compute
from opcarve.native.ir.values import Value, apply
from opcarve.native.ir.views import broadcast
from opcarve.native.kernels import rows
from opcarve.native.lowering.reductions import axes_of, moments, over
from opcarve.native.lowering.registry import aten, lowers


def _fits_template(x: Buffer) -> bool:
    return dtypes.computed_in(x.dtype) == torch.float32 and x.rank > 0 and x.count != 0


def _softmax(x: Buffer, dim: int, logarithm: bool) -> Buffer:
    if _fits_template(x):
        return views.convert(views.move_axis(rows.softmax(views.move_axis(x, dim, -1), logarithm), -1, dim), x.dtype)
    best = over(x, axes_of(x, dim), "maximum")
    shifted = compute(x.shape, lambda *index: x[index].to(best.dtype) - broadcast(best, index))
    sums = over(x, axes_of(x, dim), "add", lambda index: apply("exp", shifted[index]))

    def element(*index: Index) -> Value:
        total = broadcast(sums, index)
        return (shifted[index] - apply("log", total) if logarithm else apply("exp", shifted[index]) / total).to(x.dtype)

    return compute(x.shape, element)


@lowers(aten._softmax.default, dtypes=FLOATS)
def softmax(x: Buffer, dim: int, _half_to_float: bool = False) -> Buffer:
    return _softmax(x, dim, logarithm=False)


@lowers(aten._log_softmax.default, dtypes=FLOATS)
def log_softmax(x: Buffer, dim: int, _half_to_float: bool) -> Buffer:
    return _softmax(x, dim, logarithm=True)


def _standardized(x: Buffer, axes: Sequence[int], epsilon: float) -> tuple[Buffer, Buffer, Buffer]:
    """(x - mean) / deviation, the mean, and 1 / deviation."""
    mean, variance = moments(x, axes)
    inverse = compute(mean.shape, lambda *index: 1 / apply("sqrt", variance[index] + epsilon))
    result = compute(x.shape, lambda *i: (x[i].to(mean.dtype) - broadcast(mean, i)) * broadcast(inverse, i))
    return result, mean, inverse


def _affine(x: Buffer, scale: Buffer | None, shift: Buffer | None, dtype: torch.dtype, axes: slice) -> Buffer:
    def element(*index: Index) -> Value:
        value = x[index].to(dtypes.computed_in(dtype))
        value = value * scale[index[axes]].to(value.dtype) if scale else value
        return (value + shift[index[axes]].to(value.dtype) if shift else value).to(dtype)

    return compute(x.shape, element)


_CHANNELS = slice(1, 2)


@lowers(aten.native_layer_norm.default, dtypes=FLOATS)
def layer_norm(
    x: Buffer, shape: Sequence[Index], weight: Buffer | None, bias: Buffer | None, eps: float
) -> list[Buffer]:
    first = x.rank - len(shape)
    result, mean, inverse = _standardized(x, range(first, x.rank), eps)
    if _fits_template(x):
        result = rows.layer_norm(x, len(shape), eps)
    return [_affine(result, weight, bias, x.dtype, slice(first, None)), mean, inverse]


@lowers(aten.native_group_norm.default, dtypes=FLOATS)
def group_norm(
    x: Buffer,
    weight: Buffer | None,
    bias: Buffer | None,
    batch: Index,
    channels: Index,
    _area: Index,
    groups: int,
    eps: float,
) -> list[Buffer]:
    grouped = views.reshape(x, (batch, groups, channels // groups, product(x.shape[2:])))
    result, mean, inverse = _standardized(grouped, (2, 3), eps)
    statistics = [views.reshape(each, (batch, groups)) for each in (mean, inverse)]
    return [_affine(views.reshape(result, x.shape), weight, bias, x.dtype, _CHANNELS), *statistics]


@lowers(aten._native_batch_norm_legit_no_training.default, dtypes=FLOATS)
def batch_norm(
    x: Buffer, weight: Buffer | None, bias: Buffer | None, mean: Buffer, variance: Buffer, _momentum: float, eps: float
) -> list[Buffer]:
    """Folded to one scale and one shift for each channel, which fuse into the convolution before them."""
    dtype = dtypes.computed_in(x.dtype)
    if (
        mean.known is not None
        and variance.known is not None
        and all(not p or p.known is not None for p in (weight, bias))
    ):
        gain, offset = (
            p.known.to(dtype) if p and p.known is not None else plain for p, plain in ((weight, 1), (bias, 0))
        )
        factor = gain / (variance.known.to(dtype) + eps).sqrt()
        result = _affine(x, known(factor), known(offset - mean.known.to(dtype) * factor), x.dtype, _CHANNELS)
    else:
        standard = compute(
            x.shape,
            lambda *i: (x[i].to(dtype) - mean[i[1]].to(dtype)) / apply("sqrt", variance[i[1]].to(dtype) + eps),
        )
        result = _affine(standard, weight, bias, x.dtype, _CHANNELS)
    return [result, Buffer((0,), x.dtype), Buffer((0,), x.dtype)]


@lowers(aten._native_batch_norm_legit.no_stats, dtypes=FLOATS)
def batch_norm_by_own_statistics(
    x: Buffer, weight: Buffer | None, bias: Buffer | None, _training: bool, _momentum: float, eps: float
) -> list[Buffer]:
    result, mean, inverse = _standardized(x, [0, *range(2, x.rank)], eps)
    statistics = [views.reshape(each, x.shape[_CHANNELS]) for each in (mean, inverse)]
    return [_affine(result, weight, bias, x.dtype, _CHANNELS), *statistics]


@lowers(aten._native_batch_norm_legit_functional.default, dtypes=FLOATS)
def batch_norm_with_running_statistics(
    x: Buffer,
    weight: Buffer | None,
    bias: Buffer | None,
    mean: Buffer,
    variance: Buffer,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Buffer]:
    if training:
        raise Unsupported("training mode is not supported; call model.eval() first")
    return [*batch_norm(x, weight, bias, mean, variance, momentum, eps), mean, variance]
