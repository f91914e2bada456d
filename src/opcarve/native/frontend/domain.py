"""The domain of an exported program: the sizes at which it is right."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from opcarve.capture.eager.failures import readable_guard
from opcarve.capture.model import Captured
from opcarve.common.torch_private.symbolic_sizes import guard_locations, size_guards
from opcarve.errors import InputError
from opcarve.native.frontend.axes import Axis, as_affine, distinct_sizes, lengths_in, traced_lengths, traced_range
from opcarve.native.frontend.guards import UnreadableGuard, guard_condition
from opcarve.native.frontend.sizes import Sizes
from opcarve.native.ir.formulas import evaluate
from opcarve.native.ir.index import Index, Size, interval
from opcarve.native.ir.values import Value, constant, is_constant, ordered, same

_VERIFIED_DISTANCES = range(3, 65)
"""How far from its example the sizes of a variant are moved, to find a second point at which to verify it."""


@dataclass(frozen=True)
class Condition:
    """Something that tracing assumed of the sizes."""

    holds: Value
    text: str
    """The condition as a user reads it, such as `x.shape[0] % 3 == 0`."""
    location: str = ""
    """The model's line that it comes from, as ` (at net.py:12)`, if that is known."""
    remedy: str = "use such sizes"
    """What to tell a caller whose sizes break it."""

    def at(self, sizes: Any) -> Any:
        """Return whether it holds. `sizes` has a number for each slot, or an array of them for many points at once."""
        return np.broadcast_to(evaluate(self.holds, lambda size: sizes[size.slot]), np.shape(sizes[0]))


@dataclass(frozen=True)
class Domain:
    """The part of an entry's range at which one export of it is right."""

    axes: Sequence[Axis] = ()
    """The entry's axes, with their whole ranges."""
    sizes: Sequence[Size] = ()
    """The sizes by slot, with the range and the example of this export."""
    conditions: Sequence[Condition] = field(default_factory=tuple)
    """What the sizes must meet, in the order in which tracing assumed it."""

    def unmet(self, lengths: dict[str, int]) -> Condition | None:
        """Return the first condition that these lengths of the axes break."""
        by_slot = {axis.size.slot: axis.size_at(lengths[axis.name]) for axis in self.axes}
        sizes = [by_slot[slot] for slot in sorted(by_slot)]
        return next((condition for condition in self.conditions if not condition.at(sizes)), None)

    def lengths_at(self, sizes: Sequence[int]) -> dict[str, int]:
        """Return the length of each axis, given a size for each slot."""
        return {axis.name: axis.length(int(sizes[axis.size.slot])) for axis in self.axes}

    def lengths_to_verify(self) -> list[dict[str, int]]:
        """Return the lengths that the program was traced at, and one more set nearby if the domain has one."""
        traced = self.lengths_at([size.example for size in self.sizes])
        for distance in _VERIFIED_DISTANCES:
            for move in (distance, -distance):
                nearby = self.lengths_at([min(max(size.example + move, size.low), size.high) for size in self.sizes])
                if nearby != traced and not self.unmet(nearby):
                    return [traced, nearby]
        return [traced]

    def without_ones(self, names: Sequence[str], location: str) -> "Domain":
        """Return the domain less the sizes at which all the named axes have length 1."""
        all_one = constant(True, torch.bool)
        for axis in self.axes:
            if axis.name in names:
                all_one &= same(axis.symbolic_length, 1)
        condition = Condition(~all_one, f"{' or '.join(names)} is above 1", location)
        return replace(self, conditions=(*self.conditions, condition))


def symbols_of(axes: Sequence[Axis], sizes: Sequence[Size], traced: dict[str, Any]) -> dict[Any, Index]:
    """Express each of torch's symbols in the `sizes`, by way of the first axis whose traced length has it."""
    symbols: dict[Any, Index] = {}
    for axis in axes:
        if affine := as_affine(traced[axis.name]):
            length = axis.scale * sizes[axis.size.slot] + axis.offset
            symbols.setdefault(affine.variable, (length - affine.offset) // affine.scale)
    for axis in axes:
        if traced[axis.name].free_symbols - symbols.keys():
            raise InputError(
                f"the size of {axis.name} is {traced[axis.name]}, which a caller cannot set; "
                "give the axis a Dim of its own"
            )
    return symbols


def _traced_limits(program: ExportedProgram, length: Any) -> tuple[int, int] | None:
    """Return the least and the greatest value that tracing allows a length, if it is a constant or affine."""
    if length.is_Integer:
        return int(length), int(length)
    affine = as_affine(length)
    if affine is None:
        return None
    low, high = traced_range(program, affine.variable)
    return affine.scale * low + affine.offset, affine.scale * high + affine.offset


def _symbolic_lengths(captured: Captured, axes: Sequence[Axis]) -> dict[str, Index]:
    return lengths_in(captured.inputs) | {axis.name: axis.symbolic_length for axis in axes}


def failed_path(
    captured: Captured, axes: Sequence[Axis], lengths: Mapping[str, int], guards: Sequence[str]
) -> list[Condition]:
    """Return what holds of all sizes that follow a trace at `lengths`, which met these guards and then failed."""
    symbolic = _symbolic_lengths(captured, axes)
    # Tracing fixes a length of 0 or 1, and assumes that any other is at least 2.
    path = [
        same(symbolic[name], length) if length < 2 else ordered(2, symbolic[name]) for name, length in lengths.items()
    ]
    for guard in guards:
        with suppress(UnreadableGuard):
            path.append(guard_condition(guard, symbolic))
    return [Condition(holds, "") for holds in path]


def _guard_conditions(captured: Captured, program: ExportedProgram, axes: Sequence[Axis]) -> Iterator[Condition]:
    lengths = _symbolic_lengths(captured, axes)
    guards = list(size_guards(captured.program))
    locations = guard_locations(program) | guard_locations(captured.program)
    if captured.module is not None:
        # Decomposing assumes more. Its guards name the inputs of the first trace, which are known only for a module.
        guards += size_guards(program)
    for guard in dict.fromkeys(guards):
        # Callers' buffers are contiguous, so what tracing assumed of strides is not theirs to meet.
        if ".stride()" in guard or ".storage_offset()" in guard:
            continue
        location = locations.get(guard, "")
        try:
            yield Condition(guard_condition(guard, lengths), readable_guard(guard), location)
        except UnreadableGuard as error:
            raise InputError(
                f"the model's sizes must satisfy {readable_guard(guard)}{location}, "
                "which a build cannot check; leave those axes out of --dynamic"
            ) from error


def _distinct(conditions: Sequence[Condition]) -> list[Condition]:
    """Drop the conditions that always hold, and those that repeat an earlier one."""
    first_by_formula: dict[Value, Condition] = {}
    for condition in conditions:
        if not is_constant(condition.holds, True):
            first_by_formula.setdefault(condition.holds, condition)
    return list(first_by_formula.values())


def domain_of(captured: Captured, program: ExportedProgram, axes: Sequence[Axis]) -> Domain:
    """Return the domain of `program`, the captured one or its decomposition. Its trace may have fixed some `axes`."""
    if not axes:
        return Domain()
    traced = traced_lengths(captured, program)
    examples = lengths_in(captured.inputs)
    sizes = distinct_sizes(axes)
    translator = Sizes(symbols_of(axes, sizes, traced))
    conditions = list(_guard_conditions(captured, program, axes))
    for axis in axes:
        length = axis.symbolic_length
        shortest, longest = _traced_limits(program, traced[axis.name]) or interval(length)
        low, high = axis.sizes_within(shortest, longest)
        size = sizes[axis.size.slot]
        sizes[size.slot] = Size(size.slot, max(size.low, low), min(size.high, high), axis.size_at(examples[axis.name]))
        conditions += [
            Condition(ordered(shortest, length), f"{axis.name} is at least {shortest}"),
            Condition(ordered(length, longest), f"{axis.name} is at most {longest}"),
            Condition(same(length, translator.index(traced[axis.name])), f"{axis.name} fits the other axes"),
        ]
    return Domain(axes, sizes, _distinct(conditions))
