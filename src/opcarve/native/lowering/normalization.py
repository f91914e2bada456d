"""Lowerings of softmax, and of layer, group and batch normalisation."""

from collections.abc import Sequence

import torch

from opcarve.native.ir import dtypes, views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import Unsupported, compute, folded, pinned_copy, result_of
from opcarve.native.ir.constants import known
from opcarve.native.ir.dtypes import FLOATS
from opcarve.native.ir.index import Index, product
from opcarve.native.ir.reductions import mean_without_overflow, over, standardized
from opcarve.native.ir.steps import LayerNorm, Softmax
from opcarve.native.ir.values import Value, apply
from opcarve.native.lowering.registry import aten, lowers

_CHANNELS = slice(1, 2)
"""The part of an index or a shape that belongs to the channel axis."""


@lowers(aten._softmax.default, dtypes=FLOATS)
def softmax(x: Buffer, dim: int, _half_to_float: bool = False) -> Buffer:
    return views.convert(result_of(Softmax(x, dim)), x.dtype)


@lowers(aten._log_softmax.default, dtypes=FLOATS)
def log_softmax(x: Buffer, dim: int, _half_to_float: bool) -> Buffer:
    return views.convert(result_of(Softmax(x, dim, logarithm=True)), x.dtype)


def _affine(x: Buffer, scale: Buffer | None, shift: Buffer | None, dtype: torch.dtype, axes: slice) -> Buffer:
    """Return `x * scale + shift` in `dtype`, where the scale and the shift run along `axes`."""

    def element(*index: Index) -> Value:
        value = x[index].to(dtypes.computed_in(dtype))
        if scale:
            value = value * scale[index[axes]].to(value.dtype)
        if shift:
            value = value + shift[index[axes]].to(value.dtype)
        return value.to(dtype)

    return compute(x.shape, element)


@lowers(aten.native_layer_norm.default, dtypes=FLOATS)
def layer_norm(
    x: Buffer, shape: Sequence[Index], weight: Buffer | None, bias: Buffer | None, eps: float
) -> list[Buffer]:
    first_axis = x.rank - len(shape)
    # Few models read the statistics, and their loops are dropped if none does.
    _, mean, rstd = standardized(x, range(first_axis, x.rank), eps)
    result = result_of(LayerNorm(x, len(shape), eps))
    return [_affine(result, weight, bias, x.dtype, slice(first_axis, None)), mean, rstd]


def _standardized_by_channel(x: Buffer, groups: int, eps: float) -> tuple[Buffer, Buffer, Buffer]:
    """Return what `standardized` gives for groups of channels, by reducing each channel first and then each group.

    Every pass over `x` thus takes whole channels, which go by vectors however they lie and however few a group has.
    """
    batch, channels, *area = x.shape
    spatial_axes = range(2, x.rank)
    group_size = channels // groups

    def mean_by_group(by_channel: Buffer) -> Buffer:
        return mean_without_overflow(views.reshape(pinned_copy(by_channel), (batch, groups, group_size)), [2])

    def spread_to_channels(by_group: Buffer) -> Buffer:
        return compute((batch, channels), lambda item, channel: by_group[item, channel // group_size, 0], pinned=True)

    mean = mean_by_group(mean_without_overflow(x, spatial_axes))
    channel_means = spread_to_channels(mean)

    def deviation(index: Sequence[Index]) -> Value:
        return x[index].to(mean.dtype) - channel_means[index[:2]]

    squares = over(x, spatial_axes, "add", lambda index: deviation(index) * deviation(index))
    variance = mean_by_group(compute(squares.shape, lambda *index: squares[index] / product(area)))
    rstd = compute(mean.shape, lambda *index: 1 / apply("sqrt", variance[index] + eps))
    channel_rstds = spread_to_channels(rstd)
    return compute(x.shape, lambda *index: deviation(index) * channel_rstds[index[:2]]), mean, rstd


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
    group_size = channels // groups
    if groups == 1 or group_size == 1 or x.rank == 2:
        grouped = views.reshape(x, (batch, groups, group_size, product(x.shape[2:])))
        result, mean, rstd = standardized(grouped, (2, 3), eps)
        result = views.reshape(result, x.shape)
    else:
        result, mean, rstd = _standardized_by_channel(x, groups, eps)
    statistics = [views.reshape(statistic, (batch, groups)) for statistic in (mean, rstd)]
    return [_affine(result, weight, bias, x.dtype, _CHANNELS), *statistics]


def _known_or(parameter: Buffer | None, default: float, dtype: torch.dtype) -> torch.Tensor | None:
    """Return a parameter's known value, `default` if the layer has no such parameter, or None if it is not known."""
    if parameter is None:
        return torch.tensor(default, dtype=dtype)
    return None if parameter.known is None else parameter.known


def _scale_and_shift(
    parameters: Sequence[torch.Tensor], eps: float, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the affine map that equals a batch norm with this weight, bias, mean and variance."""
    gamma, beta, mean, variance = (parameter.to(dtype) for parameter in parameters)
    scale = gamma / (variance + eps).sqrt()
    return scale, beta - mean * scale


@lowers(aten._native_batch_norm_legit_no_training.default, dtypes=FLOATS)
def batch_norm(
    x: Buffer, weight: Buffer | None, bias: Buffer | None, mean: Buffer, variance: Buffer, _momentum: float, eps: float
) -> list[Buffer]:
    """Known parameters are folded to one scale and one shift for each channel, which fuse into a convolution."""
    dtype = dtypes.computed_in(x.dtype)
    gamma, beta = _known_or(weight, 1, dtype), _known_or(bias, 0, dtype)

    def standardize(*index: Index) -> Value:
        channel = index[1]
        return (x[index].to(dtype) - mean[channel].to(dtype)) / apply("sqrt", variance[channel].to(dtype) + eps)

    if gamma is None or beta is None or mean.known is None or variance.known is None:
        result = _affine(compute(x.shape, standardize), weight, bias, x.dtype, _CHANNELS)
    else:
        scale, shift = folded(_scale_and_shift, [gamma, beta, mean.known, variance.known], eps, dtype)
        result = _affine(x, known(scale), known(shift), x.dtype, _CHANNELS)
    return [result, Buffer((0,), x.dtype), Buffer((0,), x.dtype)]


@lowers(aten._native_batch_norm_legit.no_stats, dtypes=FLOATS)
def batch_norm_with_batch_statistics(
    x: Buffer, weight: Buffer | None, bias: Buffer | None, _training: bool, _momentum: float, eps: float
) -> list[Buffer]:
    result, mean, rstd = standardized(x, [0, *range(2, x.rank)], eps)
    statistics = [views.reshape(statistic, x.shape[_CHANNELS]) for statistic in (mean, rstd)]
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
