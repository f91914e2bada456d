"""Find the `--dynamic` ranges that describe the sizes which a build serves."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from opcarve.capture.sizes import AxisRange
from opcarve.native.frontend.axes import Axis
from opcarve.native.frontend.domain import Condition
from opcarve.native.ir.values import same

PointSizes = NDArray[np.int64]
"""Sizes as [slots, points], or as [slots] for a single point."""

_COMMON_STEPS = (2, 3, 4, 7, 8, 14, 16, 32, 64, 128)
"""The strides and patch sizes that models have."""
_MAX_STEPPED_AXES = 3
"""A step is tried on at most this many axes at once, as on a volume's depth, height and width."""


def _range_of(lengths: NDArray[np.int64], step: int) -> AxisRange:
    return AxisRange((int(lengths.min()), int(lengths.max())), step)


def _declared_step(axis: Axis) -> int:
    return axis.scale if axis.offset % axis.scale == 0 else 1


def multiples_served(axes: Sequence[Axis], served: PointSizes) -> list[Condition]:
    """Return a plain condition for each axis that is served only at multiples of a step that was not declared."""
    conditions = []
    for axis in axes:
        lengths = np.unique(axis.length(served[axis.size.slot]))
        step = int(np.gcd.reduce(lengths))
        tensor, _, number = axis.name.rpartition(":")
        if tensor and len(lengths) > 2 and step > axis.scale:
            remedy = (
                f"pad or resize that axis to a multiple of {step}, "
                f"which --dynamic {axis.name}={_range_of(lengths, step)} declares"
            )
            text = f"{tensor}.shape[{number}] % {step} == 0"
            conditions.append(Condition(same(axis.symbolic_length % step, 0), text, remedy=remedy))
    return conditions


def _within(sizes: PointSizes, lows: PointSizes, highs: PointSizes) -> NDArray[np.bool_]:
    return (sizes >= lows[:, None]) & (sizes <= highs[:, None])


def _grown_box(start: PointSizes, slots: Sequence[int], served: PointSizes, holes: PointSizes) -> PointSizes:
    """Return the served points in a box that grows from `start` along each slot in turn, up to the nearest holes."""
    lows, highs = start.copy(), start.copy()
    for slot in slots:
        within_other_slots = np.delete(_within(holes, lows, highs), slot, axis=0).all(axis=0)
        obstacles = holes[slot, within_other_slots]
        lows[slot] = obstacles[obstacles < start[slot]].max(initial=-1) + 1
        highs[slot] = obstacles[obstacles > start[slot]].min(initial=served[slot].max() + 1) - 1
    return served[:, _within(served, lows, highs).all(axis=0)]


def _step_choices(axes: Sequence[Axis]) -> Iterator[dict[Axis, int]]:
    """Yield steps by axis: none at first, and then each common step on each small set of axes."""
    # Of the axes that share a size, the first stands for all.
    leaders = {axis.size.slot: axis for axis in reversed(axes)}.values()
    yield {}
    for count in range(1, _MAX_STEPPED_AXES + 1):
        for step in _COMMON_STEPS:
            eligible = [axis for axis in leaders if axis.length(axis.size.high) >= 2 * step and axis.scale % step]
            for chosen in itertools.combinations(eligible, count):
                yield dict.fromkeys(chosen, step)


def _at_multiples(sizes: PointSizes, steps: dict[Axis, int]) -> PointSizes:
    """Return the points at which each axis's length is a multiple of its step."""
    for axis, step in steps.items():
        sizes = sizes[:, axis.length(sizes[axis.size.slot]) % step == 0]
    return sizes


def ranges_without_holes(axes: Sequence[Axis], served: PointSizes, holes: PointSizes) -> dict[str, AxisRange]:
    """Return ranges near the examples that keep the most served points and no hole.

    An axis that is left with a single length keeps its example's, so that leaving it out of `--dynamic` is a remedy.
    """
    slots = range(len(served))
    example = np.array([next(axis.size.example for axis in axes if axis.size.slot == slot) for slot in slots])
    best_box = example[:, None]
    best_steps: dict[Axis, int] = {}
    for steps in _step_choices(axes):
        candidates = _at_multiples(served, steps)
        if candidates.shape[1] <= best_box.shape[1]:
            continue
        start = candidates[:, np.abs(candidates - example[:, None]).sum(axis=0).argmin()]
        for first in slots:
            box = _grown_box(start, [*slots[first:], *slots[:first]], candidates, _at_multiples(holes, steps))
            is_fixed = np.ptp(box, axis=1) == 0
            if box.shape[1] > best_box.shape[1] and (start == example)[is_fixed].all():
                best_box, best_steps = box, steps
    ranges = {}
    for axis in axes:
        step = int(np.lcm(best_steps.get(axis, 1), _declared_step(axis)))
        ranges[axis.name] = _range_of(axis.length(best_box[axis.size.slot]), step)
    return ranges
