"""Other sizes than the examples', so that a dynamic axis is really exercised."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from opcarve.capture.graph.signature import user_inputs
from opcarve.capture.sizes import Ranges
from opcarve.common.records.manifest import DynamicAxis

UNBOUNDED_ABOVE = 1 << 20
"""A range that reaches this far is not tried at its upper end."""
_FURTHEST_MOVE = 64
"""How far from a size that the model's code excludes another is looked for."""

Lengths = dict[str, int]
"""By axis: `x:0` for an input's axis, and `n` for an input that is a number."""
Slots = dict[int, int]
"""By `DynamicAxis.slot`, the sizes from which all the axes' lengths follow."""


def lengths_text(lengths: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={length}" for name, length in lengths.items())


@dataclass(frozen=True)
class SizeRange:
    """The sizes that an entry serves."""

    axes: Sequence[DynamicAxis]
    unmet_guard: Callable[[Lengths], str | None]
    """Why the model's code excludes these lengths though they are within the axes' ranges, or None."""
    of_variants: Sequence[Lengths] = ()
    """Lengths that between them run all the code that the entry has for other sizes."""

    def lengths_of(self, inputs: Mapping[str, Any]) -> Lengths:
        shapes = {name: value.shape for name, value in inputs.items() if torch.is_tensor(value)}
        every = {f"{name}:{axis}": length for name, shape in shapes.items() for axis, length in enumerate(shape)}
        return {axis.name: every[axis.name] if axis.name in every else inputs[axis.name] for axis in self.axes}

    def refusal(self, lengths: Lengths) -> str | None:
        """Why these lengths are not served, or None."""
        first: dict[int, DynamicAxis] = {}
        for axis in self.axes:
            length, leader = lengths[axis.name], first.setdefault(axis.slot, axis)
            if not axis.low <= length <= axis.high:
                return f"{axis.name} is {length}, outside its range of {axis.low}..{axis.high}"
            fitting = axis.scale * ((lengths[leader.name] - leader.offset) // leader.scale) + axis.offset
            if length != fitting:
                return f"{axis.name} is {length}, where the model needs {fitting} for these inputs"
        return self.unmet_guard(lengths)

    def _lengths(self, slots: Slots) -> Lengths:
        return {axis.name: axis.scale * slots[axis.slot] + axis.offset for axis in self.axes}

    def _slots(self, length: Callable[[DynamicAxis], int]) -> Slots:
        return {axis.slot: (length(axis) - axis.offset) // axis.scale for axis in self.axes}

    def _wanted(self) -> Iterator[Slots]:
        """All axes at their lower ends; each alone at its upper end; and all at two odd sizes between."""
        lows, examples = self._slots(lambda axis: axis.low), self._slots(lambda axis: axis.example)
        highs = self._slots(lambda axis: axis.high)
        tops = {slot: high if high < UNBOUNDED_ABOVE else 2 * examples[slot] + 17 for slot, high in highs.items()}
        yield lows
        yield from ({**lows, slot: top} for slot, top in tops.items())
        for share in (0.08, 0.3):
            between = {slot: low + int(min(tops[slot] - low, 200) * share) + 1 for slot, low in lows.items()}
            yield {slot: min(tops[slot], size | 1) for slot, size in between.items()}

    def _nearest_served(self, wanted: Slots) -> Slots:
        """The examples' sizes are served, so move from there, one slot at a time."""
        slots = self._slots(lambda axis: axis.example)
        moves = sorted(range(-_FURTHEST_MOVE, _FURTHEST_MOVE + 1), key=abs)
        for slot, size in wanted.items():
            nearby = ({**slots, slot: size + move} for move in moves)
            slots = next((each for each in nearby if not self.refusal(self._lengths(each))), slots)
        return slots

    def choices(self) -> tuple[list[Lengths], list[str]]:
        """The lengths to verify at, and a line for each that a guard excludes and a nearby one stands in for."""
        chosen: list[Lengths] = []
        excluded = []
        for slots in self._wanted() if self.axes else ():
            if reason := self.refusal(lengths := self._lengths(slots)):
                excluded.append(f"{lengths_text(lengths)}, which the build refuses: {reason}")
                lengths = self._lengths(self._nearest_served(slots))
            if lengths not in chosen:
                chosen.append(lengths)
        chosen += [lengths for lengths in self.of_variants if lengths not in chosen]
        return chosen, list(dict.fromkeys(excluded))


def _other_size(example: int, low: int, high: float, step: int, steps: int) -> int:
    """A size near the example's. Export assumes two or more, whatever the range says."""
    nearby = example + steps * step, example + step, example - step
    return next((size for size in nearby if max(low, 2) <= size <= high), example)


def nearby_lengths(program: ExportedProgram, examples: Mapping[str, Any], ranges: Ranges) -> Lengths:
    """For every dynamic axis a length near the example's, which any runtime that takes the program must serve."""
    traced = {
        f"{name}:{axis}": (size.node.expr, example.shape[axis])
        for (name, example), node in zip(examples.items(), user_inputs(program), strict=True)
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ()))
        if isinstance(size, torch.SymInt)
    }
    steps = {f"{name}:{axis}": limits.step for (name, axis), limits in ranges.items()}
    sizes: dict[Any, int] = {}
    for name, (symbol, length) in traced.items():
        if symbol.is_Symbol and symbol not in sizes:
            limits = program.range_constraints.get(symbol)
            low, high = (int(limits.lower), float(limits.upper)) if limits else (2, float("inf"))
            # Different distances keep apart two axes that are equal in the examples by chance.
            sizes[symbol] = _other_size(length, low, high, steps.get(name, 1), steps=len(sizes) + 1)
    lengths = {name: expression.subs(sizes) for name, (expression, _) in traced.items()} if sizes else {}
    return {name: int(length) for name, length in lengths.items() if not length.free_symbols}
