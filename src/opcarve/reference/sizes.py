"""This module chooses other sizes than the examples', so that a dynamic axis is really exercised."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from opcarve.capture.graph.signature import user_inputs
from opcarve.capture.sizes import Ranges
from opcarve.common.records.manifest import DynamicAxis

UNBOUNDED_ABOVE = 1 << 20
"""A range that reaches this far is not tried at its upper end."""
_COSTLY_ELEMENTS = 1 << 19
"""An axis is costly if every step along it adds this many elements."""
_FURTHEST_MOVE = 64
"""A substitute for a size that the model's code excludes is looked for within this distance."""
_INNER_SHARES = (0.08, 0.3)
_INNER_SPAN = 200
"""Two sizes inside a range are tried, at these shares of at most this much of it, which keeps them cheap."""

Lengths = dict[str, int]
"""Lengths are keyed `x:0` for an input's axis, and `n` for an input that is a number."""
Slots = dict[int, int]
"""These are the sizes from which all the axes' lengths follow, keyed by `DynamicAxis.slot`."""


def lengths_text(lengths: Mapping[str, int]) -> str:
    """Return lengths as messages show them, such as `x:0=3, x:1=8`."""
    return ", ".join(f"{name}={length}" for name, length in lengths.items())


def axis_lengths(inputs: Mapping[str, Any]) -> Lengths:
    """Return the length of every axis of the tensors among some inputs."""
    shapes = {name: value.shape for name, value in inputs.items() if torch.is_tensor(value)}
    return {f"{name}:{axis}": length for name, shape in shapes.items() for axis, length in enumerate(shape)}


def costly_axes_of(inputs: Mapping[str, Any]) -> set[str]:
    """Return the axes at which a much greater length than these inputs' would take too much memory to verify."""
    return {
        name
        for name, length in axis_lengths(inputs).items()
        if inputs[name.rpartition(":")[0]].numel() >= max(length, 1) * _COSTLY_ELEMENTS
    }


@dataclass(frozen=True)
class SizeRange:
    """This record holds the sizes that an entry serves."""

    axes: Sequence[DynamicAxis]
    unmet_guard: Callable[[Lengths], str | None]
    """This returns why the model's code excludes lengths that are within the axes' ranges, or None."""
    of_variants: Sequence[Lengths] = ()
    """Lengths that between them run all the code that the entry has for other sizes."""
    costly_axes: Collection[str] = ()
    """The axes along which an input grows quickly, as a pool of cache pages does. See `costly_axes_of`."""

    def lengths_of(self, inputs: Mapping[str, Any]) -> Lengths:
        """Return the lengths that the dynamic axes have in some inputs."""
        lengths = {**inputs, **axis_lengths(inputs)}
        return {axis.name: lengths[axis.name] for axis in self.axes}

    def refusal(self, lengths: Lengths) -> str | None:
        """Return why these lengths are not served, or None."""
        first_of_slot: dict[int, DynamicAxis] = {}
        for axis in self.axes:
            length = lengths[axis.name]
            if not axis.low <= length <= axis.high:
                return f"{axis.name} is {length}, outside its range of {axis.low}..{axis.high}"
            first = first_of_slot.setdefault(axis.slot, axis)
            size = (lengths[first.name] - first.offset) // first.scale
            expected = axis.scale * size + axis.offset
            if length != expected:
                return f"{axis.name} is {length}, where the model needs {expected} for these inputs"
        return self.unmet_guard(lengths)

    def choices(self) -> tuple[list[Lengths], list[str]]:
        """Return the lengths to verify at, and a line for any that a guard excludes and a nearby one replaces."""
        chosen: list[Lengths] = []
        excluded = []
        for slots in self._sizes_to_try():
            lengths = self._lengths(slots)
            if reason := self.refusal(lengths):
                excluded.append(f"{lengths_text(lengths)}, which the build refuses: {reason}")
                lengths = self._lengths(self._nearest_served(slots))
            if lengths not in chosen:
                chosen.append(lengths)
        chosen += [lengths for lengths in self.of_variants if lengths not in chosen]
        return chosen, list(dict.fromkeys(excluded))

    def _lengths(self, slots: Slots) -> Lengths:
        return {axis.name: axis.scale * slots[axis.slot] + axis.offset for axis in self.axes}

    def _slots(self, length_of: Callable[[DynamicAxis], int]) -> Slots:
        return {axis.slot: (length_of(axis) - axis.offset) // axis.scale for axis in self.axes}

    def _sizes_to_try(self) -> Iterator[Slots]:
        """Yield all axes at their lower ends, every one alone at its upper end, and all at two odd sizes between."""
        if not self.axes:
            return
        lows = self._slots(lambda axis: axis.low)
        highs = self._slots(lambda axis: axis.high)
        costly_slots = {axis.slot for axis in self.axes if axis.name in self.costly_axes}
        for slot, example in self._slots(lambda axis: axis.example).items():
            if highs[slot] >= UNBOUNDED_ABOVE:
                # The second is odd, and well past the example however small that is.
                highs[slot] = example + 1 if slot in costly_slots else 2 * example + 17
        yield lows
        for slot, high in highs.items():
            yield {**lows, slot: high}
        for share in _INNER_SHARES:
            inner = {slot: low + int(min(highs[slot] - low, _INNER_SPAN) * share) + 1 for slot, low in lows.items()}
            yield {slot: min(highs[slot], size | 1) for slot, size in inner.items()}

    def _nearest_served(self, target: Slots) -> Slots:
        """Return served sizes near the target. The examples' sizes are served, so it moves from there slot by slot."""
        slots = self._slots(lambda axis: axis.example)
        moves = sorted(range(-_FURTHEST_MOVE, _FURTHEST_MOVE + 1), key=abs)
        for slot, size in target.items():
            for move in moves:
                candidate = {**slots, slot: size + move}
                if not self.refusal(self._lengths(candidate)):
                    slots = candidate
                    break
        return slots


def _nearby_size(example: int, limits: Any, step: int, distance: int) -> int:
    """Return a size within `limits` that is `distance` steps from the example's, or else one step, or else none."""
    low, high = (int(limits.lower), float(limits.upper)) if limits else (0, math.inf)
    nearby = example + distance * step, example + step, example - step
    # Export assumes 2 or more, whatever the range says.
    return next((size for size in nearby if max(low, 2) <= size <= high), example)


def nearby_lengths(program: ExportedProgram, examples: Mapping[str, Any], ranges: Ranges) -> Lengths:
    """Return a length near the example's for every dynamic axis. Any runtime that takes the program must serve it."""
    expressions = {
        f"{name}:{axis}": size.node.expr
        for name, node in zip(examples, user_inputs(program), strict=True)
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ()))
        if isinstance(size, torch.SymInt)
    }
    example_lengths = axis_lengths(examples)
    steps = {f"{name}:{axis}": limits.step for (name, axis), limits in ranges.items()}
    sizes: dict[Any, int] = {}
    for name, expression in expressions.items():
        if expression.is_Symbol and expression not in sizes:
            limits = program.range_constraints.get(expression)
            # Different distances keep apart two axes that are equal in the examples by chance.
            sizes[expression] = _nearby_size(example_lengths[name], limits, steps.get(name, 1), len(sizes) + 1)
    if not sizes:
        return {}
    lengths = {name: expression.subs(sizes) for name, expression in expressions.items()}
    return {name: int(length) for name, length in lengths.items() if not length.free_symbols}
