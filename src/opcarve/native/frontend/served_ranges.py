"""From the sizes that a build serves to the `--dynamic` ranges that say so. Sizes come as [slots, points]."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from opcarve.capture.sizes import AxisRange
from opcarve.native.frontend.axes import Axis
from opcarve.native.frontend.domain import Condition
from opcarve.native.frontend.guards import same

Sizes = NDArray[np.int64]

_STEPS = (2, 3, 4, 7, 8, 14, 16, 32, 64, 128)
"""The strides and patch sizes that models have."""
_MOST_STEPPED = 3
"""A step is tried on at most this many axes at once, as on a volume's depth, height and width."""


def _range_of(lengths: NDArray[np.int64], step: int) -> AxisRange:
    return AxisRange((int(lengths.min()), int(lengths.max())), step)


def _declared_step(axis: Axis) -> int:
    return axis.scale if axis.offset % axis.scale == 0 else 1


def multiples_served(axes: Sequence[Axis], served: Sizes) -> list[Condition]:
    """For each axis that is served only at multiples that were not declared, a condition that says so plainly."""
    conditions = []
    for axis in axes:
        lengths = np.unique(axis.length(served[axis.size.slot]))
        step = int(np.gcd.reduce(lengths))
        name, _, number = axis.name.rpartition(":")
        if name and len(lengths) > 2 and step > axis.scale:
            remedy = (
                f"pad or resize that axis to a multiple of {step}, "
                f"which --dynamic {axis.name}={_range_of(lengths, step)} declares"
            )
            text = f"{name}.shape[{number}] % {step} == 0"
            conditions.append(Condition(same(axis.symbolic_length % step, 0), text, remedy=remedy))
    return conditions


def _inside(sizes: Sizes, lows: Sizes, highs: Sizes) -> NDArray[np.bool_]:
    return (sizes >= lows[:, None]) & (sizes <= highs[:, None])


def _grown_box(start: Sizes, order: Sequence[int], served: Sizes, holes: Sizes) -> Sizes:
    """The served sizes in a box that grows from one point, along each slot in turn, until it would touch a hole."""
    lows, highs = start.copy(), start.copy()
    for slot in order:
        in_the_way = holes[slot, np.delete(_inside(holes, lows, highs), slot, axis=0).all(axis=0)]
        lows[slot] = in_the_way[in_the_way < start[slot]].max(initial=-1) + 1
        highs[slot] = in_the_way[in_the_way > start[slot]].min(initial=served[slot].max() + 1) - 1
    return served[:, _inside(served, lows, highs).all(axis=0)]


def _step_choices(axes: Sequence[Axis]) -> Iterator[dict[Axis, int]]:
    """No step, and then each step on each few of the axes. Of axes that share a size, the first stands for all."""
    leaders = {axis.size.slot: axis for axis in reversed(axes)}.values()
    yield {}
    for count in range(1, _MOST_STEPPED + 1):
        for step in _STEPS:
            roomy = [axis for axis in leaders if axis.length(axis.size.high) >= 2 * step and axis.scale % step]
            yield from (dict.fromkeys(chosen, step) for chosen in itertools.combinations(roomy, count))


def _multiples(sizes: Sizes, steps: dict[Axis, int]) -> Sizes:
    for axis, step in steps.items():
        sizes = sizes[:, axis.length(sizes[axis.size.slot]) % step == 0]
    return sizes


def ranges_without_holes(axes: Sequence[Axis], served: Sizes, holes: Sizes) -> dict[str, AxisRange]:
    """Ranges near the examples that keep the most served sizes and no hole. One of a single length is the example's."""
    slots = range(len(served))
    example = np.array([next(axis.size.example for axis in axes if axis.size.slot == slot) for slot in slots])
    best, best_steps = example[:, None], dict[Axis, int]()
    for steps in _step_choices(axes):
        candidates = _multiples(served, steps)
        if candidates.shape[1] <= best.shape[1]:
            continue
        start = candidates[:, np.abs(candidates - example[:, None]).sum(axis=0).argmin()]
        for first in slots:
            box = _grown_box(start, [*slots[first:], *slots[:first]], candidates, _multiples(holes, steps))
            is_fixed = np.ptp(box, axis=1) == 0
            if box.shape[1] > best.shape[1] and (start == example)[is_fixed].all():
                best, best_steps = box, steps
    return {
        axis.name: _range_of(
            axis.length(best[axis.size.slot]), int(np.lcm(best_steps.get(axis, 1), _declared_step(axis)))
        )
        for axis in axes
    }
