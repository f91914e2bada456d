"""Transposed convolution, as plain ones.

Along an axis of stride `s`, the output at `s * q + r`, counted with its padding, meets only the taps `r`, `r + s`, ...
at the inputs `q`, `q - 1`, ... So each of the `s` *phases* `r` is a plain convolution with a few of the taps.
Phases with equally many taps are the channels of one convolution, and no zeros are inserted or multiplied.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from functools import partial

import torch

from opcarve.native.ir import dtypes
from opcarve.native.ir.buffers import Buffer, Shape
from opcarve.native.ir.building import compute, result_of
from opcarve.native.ir.index import Index, example, flatten, product, unflatten
from opcarve.native.ir.steps import Convolution, TransposedPart, Window
from opcarve.native.ir.values import Value, branch, constant, inside


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Phases:
    """Neighbouring phases of one axis, which have equally many taps."""

    stride: int
    first: int
    count: int
    taps: Index

    def tap(self, phase: Index, place: Index) -> Index:
        """The filter's tap at a place of the plain convolution's window, which meets them in reverse."""
        return self.first + phase + self.stride * (self.taps - 1 - place)


def _phases_of(size: Index, stride: int) -> list[_Phases]:
    """A phase that no tap reaches, in a filter shorter than its stride, is left out."""
    taps, longer = size // stride, example(size % stride)
    both = (
        _Phases(stride=stride, first=0, count=longer, taps=taps + 1),
        _Phases(stride=stride, first=longer, count=stride - longer, taps=taps),
    )
    return [each for each in both if each.count and each.taps != 0]


def _arranged(weight: torch.Tensor, groups: int, axes: Sequence[_Phases]) -> torch.Tensor:
    """`_filters` of a tensor that is known."""
    filters = torch.unflatten(weight, 0, (groups, -1)).transpose(1, 2)
    for axis in axes:  # Each turn replaces the first axis of taps by a last two, of phases and places.
        taps = [[axis.tap(phase, place) for place in range(example(axis.taps))] for phase in range(axis.count)]
        filters = filters.movedim(3, -1)[..., torch.tensor(taps)]
    filters = filters.permute(0, *range(3, filters.dim(), 2), 1, 2, *range(4, filters.dim(), 2))
    return filters.flatten(0, len(axes) + 1)


def _filters(weight: Buffer, groups: int, axes: Sequence[_Phases]) -> Buffer:
    """From [inputs, outputs of a group, *taps] to [(group, *phases, output), inputs of a group, *places]."""
    inputs, outputs = weight.shape[0] // groups, weight.shape[1]
    channels = groups, *(axis.count for axis in axes), outputs

    def source(channel: Index, input_: Index, *places: Index) -> tuple[Index, ...]:
        group, *phases, output = unflatten(channel, channels)
        return group * inputs + input_, output, *map(_Phases.tap, axes, phases, places)

    shape = product(channels), inputs, *(axis.taps for axis in axes)
    known = None if weight.known is None else _arranged(weight.known, groups, axes)
    return compute(shape, lambda *index: weight[source(*index)], known=known)


def _convolve(
    x: Buffer, weight: Buffer, window: Window, groups: int, area: Shape, axes: Sequence[_Phases]
) -> Convolution:
    """Those phases, as [batch, (group, *phases, output), *steps]. The steps start at the first output's."""
    skipped = [padding // axis.stride for padding, axis in zip(window.before, axes, strict=True)]
    last = [(size - 1 + p) // axis.stride for size, p, axis in zip(area, window.before, axes, strict=True)]
    plain = Window(
        size=[axis.taps for axis in axes],
        stride=[1] * len(axes),
        before=[(axis.taps - 1) * d - skip for axis, d, skip in zip(axes, window.dilation, skipped, strict=True)],
        dilation=window.dilation,
    )
    steps = tuple(end - skip + 1 for end, skip in zip(last, skipped, strict=True))
    return Convolution(x, _filters(weight, groups, axes), plain, groups, steps)


def _spread(x: Buffer, strides: Sequence[Index]) -> Buffer:
    """The input with zeros between its elements."""

    def element(n: Index, channel: Index, *position: Index) -> Value:
        on_grid = inside([at % step for at, step in zip(position, strides, strict=True)], [1] * len(position))
        return branch(on_grid, x[(n, channel, *(at // step for at, step in zip(position, strides, strict=True)))], 0)

    sizes = [(size - 1) * step + 1 for size, step in zip(x.shape[2:], strides, strict=True)]
    return compute((*x.shape[:2], *sizes), element)


def transposed_convolution(x: Buffer, weight: Buffer, window: Window, groups: int, shape: Shape) -> Buffer:
    """The sums, without a bias and not yet rounded, channels last."""
    # Dilation would give each phase its own offset, and a dynamic size its own taps. Such an axis gets zeros after all.
    given = zip(window.size, window.stride, window.dilation, strict=True)
    strides = [step if isinstance(size, int) and isinstance(step, int) and gap == 1 else 1 for size, step, gap in given]
    if strides != list(window.stride):
        x = _spread(x, [whole // kept for whole, kept in zip(window.stride, strides, strict=True)])
    batch, channels, *area = shape
    choices = [_phases_of(size, stride) for size, stride in zip(window.size, strides, strict=True)]
    siblings: list[Convolution] = []
    parts: dict[tuple[_Phases, ...], Buffer] = {}
    for axes in itertools.product(*choices):
        convolution = _convolve(x, weight, window, groups, tuple(area), axes)
        convolution.part = TransposedPart(siblings=siblings, arrange=partial(_arranged, groups=groups, axes=axes))
        siblings.append(convolution)
        parts[axes] = result_of(convolution)

    def element(item: Index, *index: Index) -> Value:
        group, output = unflatten(index[-1], (groups, weight.shape[1]))
        padded = [at + padding % stride for at, padding, stride in zip(index, window.before, strides, strict=False)]
        steps = [at // stride for at, stride in zip(padded, strides, strict=True)]
        value = constant(0, dtypes.computed_in(x.dtype))
        for axes, sums in parts.items():
            phases = [at % axis.stride - axis.first for at, axis in zip(padded, axes, strict=True)]
            counts = [axis.count for axis in axes]
            channel = flatten((group, *phases, output), (groups, *counts, weight.shape[1]))
            value = branch(inside(phases, counts), sums[(item, channel, *steps)], value)
        return value

    return compute((batch, *area, channels), element)
