"""Softmax and the norms."""

from collections.abc import Sequence

import torch

from opcarve.native.ir import dtypes, views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import Unsupported, compute, pinned_copy, result_of
from opcarve.native.ir.constants import known
from opcarve.native.ir.dtypes import FLOATS
from opcarve.native.ir.index import Index, product
from opcarve.native.ir.reductions import mean_without_overflow, over, standardized
from opcarve.native.ir.steps import LayerNorm, Softmax
from opcarve.native.ir.values import Value, apply
from opcarve.native.lowering.registry import aten, lowers


@lowers(aten._softmax.default, dtypes=FLOATS)
def softmax(x: Buffer, dim: int, _half_to_float: bool = False) -> Buffer:
    return views.convert(result_of(Softmax(x, dim)), x.dtype)


@lowers(aten._log_softmax.default, dtypes=FLOATS)
def log_softmax(x: Buffer, dim: int, _half_to_float: bool) -> Buffer:
    return views.convert(result_of(Softmax(x, dim, logarithm=True)), x.dtype)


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
    _, mean, inverse = standardized(x, range(first, x.rank), eps)
    result = result_of(LayerNorm(x, len(shape), eps))
    return [_affine(result, weight, bias, x.dtype, slice(first, None)), mean, inverse]


def _standardized_by_channel(x: Buffer, groups: int, eps: float) -> tuple[Buffer, Buffer, Buffer]:
    """As `standardized` for groups of channels. Every pass over `x` takes whole channels, which go by vectors
    however they lie and however few a group has."""
    (batch, channels, *_), area = x.shape, range(2, x.rank)
    members = channels // groups

    def of_groups(of_channels: Buffer) -> Buffer:
        return mean_without_overflow(views.reshape(pinned_copy(of_channels), (batch, groups, members)), [2])

    def for_channels(of_groups: Buffer) -> Buffer:
        return compute((batch, channels), lambda item, channel: of_groups[item, channel // members, 0], pinned=True)

    mean = of_groups(mean_without_overflow(x, area))
    centres = for_channels(mean)

    def deviation(index: Sequence[Index]) -> Value:
        return x[index].to(mean.dtype) - centres[index[:2]]

    squares = over(x, area, "add", lambda index: deviation(index) * deviation(index))
    variance = of_groups(compute(squares.shape, lambda *index: squares[index] / product(x.shape[2:])))
    inverse = compute(mean.shape, lambda *index: 1 / apply("sqrt", variance[index] + eps))
    scales = for_channels(inverse)
    return compute(x.shape, lambda *index: deviation(index) * scales[index[:2]]), mean, inverse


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
    members = channels // groups
    grouped = views.reshape(x, (batch, groups, members, product(x.shape[2:])))
    if groups == 1 or members == 1 or x.rank == 2:
        result, mean, inverse = standardized(grouped, (2, 3), eps)
        result = views.reshape(result, x.shape)
    else:
        result, mean, inverse = _standardized_by_channel(x, groups, eps)
    statistics = [views.reshape(each, (batch, groups)) for each in (mean, inverse)]
    return [_affine(result, weight, bias, x.dtype, _CHANNELS), *statistics]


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
    result, mean, inverse = standardized(x, [0, *range(2, x.rank)], eps)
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
