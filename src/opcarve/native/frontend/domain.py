"""The sizes at which one exported program is right."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from opcarve.capture.eager.failures import readable_guard
from opcarve.capture.model import Captured
from opcarve.common.torch_private.symbolic_sizes import guard_locations, size_guards
from opcarve.errors import InputError
from opcarve.native.frontend.axes import Axis, as_line, lengths_in, traced_lengths, traced_range
from opcarve.native.frontend.guards import UnreadableGuard, guard_condition, same
from opcarve.native.frontend.sizes import Sizes
from opcarve.native.ir.formulas import evaluate
from opcarve.native.ir.index import Index, Size, interval
from opcarve.native.ir.values import Value, constant, is_constant, ordered

_FURTHEST_MOVE = 65


@dataclass(frozen=True)
class Condition:
    holds: Value
    text: str
    """As a user reads it, such as `x.shape[0] % 3 == 0`."""
    location: str = ""
    """The model's line that it comes from, as ` (at net.py:12)`, if that is known."""
    remedy: str = "use such sizes"
    """For a caller whose sizes break it."""

    def at(self, sizes: Any) -> Any:
        """`sizes` has a number for each slot, or an array for each."""
        return np.broadcast_to(evaluate(self.holds, lambda size: sizes[size.slot]), np.shape(sizes[0]))


@dataclass(frozen=True)
class Domain:
    axes: Sequence[Axis] = ()
    """The entry's, with their whole ranges."""
    sizes: Sequence[Size] = ()
    """By slot, with the range and the example of this program."""
    conditions: Sequence[Condition] = field(default_factory=tuple)
    """In the order in which tracing met them."""

    def unmet(self, lengths: dict[str, int]) -> Condition | None:
        sizes = {axis.size.slot: (lengths[axis.name] - axis.offset) // axis.scale for axis in self.axes}
        return next((each for each in self.conditions if not each.at([sizes[slot] for slot in sorted(sizes)])), None)

    def lengths_at(self, sizes: Sequence[int]) -> dict[str, int]:
        return {axis.name: axis.length(int(sizes[axis.size.slot])) for axis in self.axes}

    def lengths_to_verify(self) -> list[dict[str, int]]:
        """The lengths that the program was traced at, and others nearby in the domain, where there are any."""
        traced = self.lengths_at([size.example for size in self.sizes])
        nearby = (
            self.lengths_at([min(max(size.example + move, size.low), size.high) for size in self.sizes])
            for distance in range(3, _FURTHEST_MOVE)
            for move in (distance, -distance)
        )
        return [traced, *islice((each for each in nearby if each != traced and not self.unmet(each)), 1)]

    def without_ones(self, names: Sequence[str], location: str) -> "Domain":
        """Less the sizes at which all these axes are 1."""
        all_one = constant(True, torch.bool)
        for axis in self.axes:
            all_one &= same(axis.symbolic_length, 1) if axis.name in names else True
        excluded = Condition(~all_one, f"{' or '.join(names)} is above 1", location)
        return replace(self, conditions=(*self.conditions, excluded))


def symbols_of(axes: Sequence[Axis], sizes: Sequence[Size], traced: dict[str, Any]) -> dict[Any, Index]:
    """Each of torch's symbols in terms of the `sizes`, by way of the first axis that has it."""
    symbols: dict[Any, Index] = {}
    for axis in axes:
        if line := as_line(traced[axis.name]):
            symbol, scale, offset = line
            symbols.setdefault(symbol, (axis.scale * sizes[axis.size.slot] + axis.offset - offset) // scale)
    for axis in axes:
        if traced[axis.name].free_symbols - symbols.keys():
            raise InputError(
                f"the size of {axis.name} is {traced[axis.name]}, which a caller cannot set; "
                "give the axis a Dim of its own"
            )
    return symbols


def _traced_lengths(program: ExportedProgram, expression: Any) -> tuple[int, int] | None:
    if expression.is_Integer:
        return int(expression), int(expression)
    if (line := as_line(expression)) is None:
        return None
    symbol, scale, offset = line
    low, high = traced_range(program, symbol)
    return scale * low + offset, scale * high + offset


def failed_path(
    captured: Captured, axes: Sequence[Axis], lengths: Mapping[str, int], guards: Sequence[str]
) -> list[Condition]:
    """What holds of all sizes that take the path of a trace at `lengths`, which met these guards and then failed."""
    symbolic = lengths_in(captured.inputs) | {axis.name: axis.symbolic_length for axis in axes}
    path = [
        same(symbolic[name], length) if length < 2 else ordered(2, symbolic[name]) for name, length in lengths.items()
    ]
    for guard in guards:
        with suppress(UnreadableGuard):
            path.append(guard_condition(guard, symbolic))
    return [Condition(holds, "") for holds in path]


def _guards(captured: Captured, program: ExportedProgram, axes: Sequence[Axis]) -> Iterator[Condition]:
    lengths = lengths_in(captured.inputs) | {axis.name: axis.symbolic_length for axis in axes}
    of_export, locations = size_guards(captured.program), guard_locations(program) | guard_locations(captured.program)
    # Decomposing assumes more. Its guards name the inputs of the first trace, which are known only for a module.
    for guard in dict.fromkeys([*of_export, *(size_guards(program) if captured.module is not None else ())]):
        # Callers' buffers are contiguous, so what tracing assumed of strides is not theirs to meet.
        if ".stride()" in guard or ".storage_offset()" in guard:
            continue
        try:
            yield Condition(guard_condition(guard, lengths), readable_guard(guard), locations.get(guard, ""))
        except UnreadableGuard as error:
            raise InputError(
                f"the model's sizes must satisfy {readable_guard(guard)}{locations.get(guard, '')}, "
                "which a build cannot check; leave those axes out of --dynamic"
            ) from error


def domain_of(captured: Captured, program: ExportedProgram, axes: Sequence[Axis]) -> Domain:
    """`program` is the captured one, decomposed. It may have been traced with some of the `axes` fixed."""
    if not axes:
        return Domain()
    traced, examples = traced_lengths(captured, program), lengths_in(captured.inputs)
    whole = sorted({axis.size for axis in axes}, key=lambda size: size.slot)
    reader, sizes = Sizes(symbols_of(axes, whole, traced)), list(whole)
    conditions = list(_guards(captured, program, axes))
    for axis in axes:
        length, size = axis.symbolic_length, sizes[axis.size.slot]
        least, most = limits = _traced_lengths(program, traced[axis.name]) or interval(length)
        low, high = axis.sizes_within(*limits)
        example = (examples[axis.name] - axis.offset) // axis.scale
        sizes[size.slot] = Size(size.slot, max(size.low, low), min(size.high, high), example)
        conditions += [
            Condition(ordered(least, length), f"{axis.name} is at least {least}"),
            Condition(ordered(length, most), f"{axis.name} is at most {most}"),
            Condition(same(length, reader.index(traced[axis.name])), f"{axis.name} fits the other axes"),
        ]
    distinct = {each.holds: each for each in reversed(conditions) if not is_constant(each.holds, True)}
    return Domain(axes, sizes, [each for each in conditions if distinct.get(each.holds) is each])
