"""Lower a transposed convolution to plain ones.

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
from opcarve.native.ir.building import compute, folded, result_of
from opcarve.native.ir.index import Index, example, product
from opcarve.native.ir.offsets import flatten, unflatten
from opcarve.native.ir.steps import Convolution, TransposedPart, Window
from opcarve.native.ir.values import Value, branch, constant, inside


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Phases:
    """Neighbouring phases of one axis, which have equally many taps."""

    stride: int
    first: int
    count: int
    taps: Index

    def tap(self, phase: Index, window_position: Index) -> Index:
        """Return the filter's tap at a position of the plain convolution's window, which meets them in reverse."""
        return self.first + phase + self.stride * (self.taps - 1 - window_position)


def _phases_of(size: Index, stride: int) -> list[_Phases]:
    """Group one axis's phases by their number of taps. A filter shorter than its stride leaves some phases out."""
    taps = size // stride
    longer = example(size % stride)
    groups = (
        _Phases(stride=stride, first=0, count=longer, taps=taps + 1),
        _Phases(stride=stride, first=longer, count=stride - longer, taps=taps),
    )
    return [phases for phases in groups if phases.count and phases.taps != 0]


def _arranged(weight: torch.Tensor, groups: int, axes: Sequence[_Phases]) -> torch.Tensor:
    """Return what `_filters` gives, for a weight that is known."""
    filters = torch.unflatten(weight, 0, (groups, -1)).transpose(1, 2)  # [group, output, input, *taps]
    for axis in axes:  # Each iteration replaces the first axis of taps by a last two, of phases and window positions.
        window = range(example(axis.taps))
        taps = [[axis.tap(phase, position) for position in window] for phase in range(axis.count)]
        filters = filters.movedim(3, -1)[..., torch.tensor(taps)]
    phase_axes, window_axes = range(3, filters.dim(), 2), range(4, filters.dim(), 2)
    return filters.permute(0, *phase_axes, 1, 2, *window_axes).flatten(0, len(axes) + 1)


def _filters(weight: Buffer, groups: int, axes: Sequence[_Phases]) -> Buffer:
    """Rearrange [inputs, outputs of a group, *taps] to [(group, *phases, output), inputs of a group, *window]."""
    inputs, outputs = weight.shape[0] // groups, weight.shape[1]
    channels = groups, *(axis.count for axis in axes), outputs

    def element(channel: Index, input_channel: Index, *window_position: Index) -> Value:
        group, *phases, output = unflatten(channel, channels)
        return weight[(group * inputs + input_channel, output, *map(_Phases.tap, axes, phases, window_position))]

    shape = product(channels), inputs, *(axis.taps for axis in axes)
    known = None if weight.known is None else folded(_arranged, weight.known, groups, axes)
    return compute(shape, element, known=known)


def _plain_convolution(
    x: Buffer, weight: Buffer, window: Window, groups: int, area: Shape, axes: Sequence[_Phases]
) -> Convolution:
    """Return the step for some phases, as [batch, (group, *phases, output), *q], starting at the first output's q."""
    padding, lengths = [], []
    for axis, size, before, dilation in zip(axes, area, window.before, window.dilation, strict=True):
        first_q = before // axis.stride
        last_q = (size - 1 + before) // axis.stride
        padding.append((axis.taps - 1) * dilation - first_q)
        lengths.append(last_q - first_q + 1)
    plain = Window(size=[axis.taps for axis in axes], stride=[1] * len(axes), before=padding, dilation=window.dilation)
    return Convolution(x, _filters(weight, groups, axes), plain, groups, tuple(lengths))


def _with_zeros_between(x: Buffer, strides: Sequence[Index]) -> Buffer:
    def element(item: Index, channel: Index, *position: Index) -> Value:
        remainders = [at % stride for at, stride in zip(position, strides, strict=True)]
        source = [at // stride for at, stride in zip(position, strides, strict=True)]
        return branch(inside(remainders, [1] * len(position)), x[(item, channel, *source)], 0)

    sizes = [(size - 1) * stride + 1 for size, stride in zip(x.shape[2:], strides, strict=True)]
    return compute((*x.shape[:2], *sizes), element)


def _phase_count(size: Index, stride: Index, dilation: Index) -> int:
    """Return an axis's stride, or 1 if the axis must have zeros inserted after all.

    Dilation would give each phase its own offset, and a dynamic size its own taps.
    """
    return stride if isinstance(size, int) and isinstance(stride, int) and dilation == 1 else 1


def transposed_convolution(x: Buffer, weight: Buffer, window: Window, groups: int, shape: Shape) -> Buffer:
    """Return the sums of a result of `shape`, with the channels last, without a bias and not yet rounded."""
    strides = list(map(_phase_count, window.size, window.stride, window.dilation))
    if strides != list(window.stride):
        x = _with_zeros_between(x, [stride // kept for stride, kept in zip(window.stride, strides, strict=True)])
    batch, channels, *area = shape
    group_outputs = weight.shape[1]
    siblings: list[Convolution] = []
    sums_by_phases: dict[tuple[_Phases, ...], Buffer] = {}
    for axes in itertools.product(*map(_phases_of, window.size, strides)):
        convolution = _plain_convolution(x, weight, window, groups, tuple(area), axes)
        convolution.part = TransposedPart(siblings=siblings, arrange=partial(_arranged, groups=groups, axes=axes))
        siblings.append(convolution)
        sums_by_phases[axes] = result_of(convolution)

    def element(*index: Index) -> Value:
        item, *position, channel = index
        group, output = unflatten(channel, (groups, group_outputs))
        padded = [at + before % stride for at, before, stride in zip(position, window.before, strides, strict=True)]
        q = [at // stride for at, stride in zip(padded, strides, strict=True)]
        value = constant(0, dtypes.computed_in(x.dtype))
        for axes, sums in sums_by_phases.items():
            phases = [at % axis.stride - axis.first for at, axis in zip(padded, axes, strict=True)]
            counts = [axis.count for axis in axes]
            plain_channel = flatten((group, *phases, output), (groups, *counts, group_outputs))
            value = branch(inside(phases, counts), sums[(item, plain_channel, *q)], value)
        return value

    return compute((batch, *area, channels), element)
