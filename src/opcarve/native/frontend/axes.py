"""The dynamic axes of an entry, as its callers see them.

An axis is named `INPUT:NUMBER`, and has a *length*. A run is given one *size* for each slot, and axes whose lengths
follow from one another share a slot.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import sympy
import torch
from numpy.typing import NDArray
from torch.export import ExportedProgram

from opcarve.capture.graph.signature import user_inputs
from opcarve.capture.model import Captured
from opcarve.native.ir.index import UNBOUNDED, Index, Size

Sized = TypeVar("Sized", int, NDArray[np.int64])


class Affine(NamedTuple):
    """A length of the form `scale * variable + offset`."""

    variable: Any
    """One of torch's symbols, or the name of an axis that varies alone."""
    scale: int
    offset: int

    def variable_range(self, shortest: int, longest: int) -> tuple[int, int]:
        """Return the least and the greatest value of the variable at which the length is within these limits."""
        return -((self.offset - shortest) // self.scale), (longest - self.offset) // self.scale


@dataclass(frozen=True)
class Axis:
    """A dynamic axis of an input, whose length is `scale * size + offset`."""

    name: str
    size: Size
    scale: int
    offset: int

    def length(self, size: Sized) -> Sized:
        return self.scale * size + self.offset

    def size_at(self, length: int) -> int:
        return (length - self.offset) // self.scale

    @property
    def symbolic_length(self) -> Index:
        return self.scale * self.size + self.offset

    def sizes_within(self, shortest: int, longest: int) -> tuple[int, int]:
        """Return the least and the greatest size at which the length is within these limits."""
        return Affine(self.size, self.scale, self.offset).variable_range(shortest, longest)


def distinct_sizes(axes: Sequence[Axis]) -> list[Size]:
    """Return the sizes of the axes, by slot."""
    return sorted({axis.size for axis in axes}, key=lambda size: size.slot)


def expression_of(size: Any) -> Any:
    """Return a number, symbolic or not, as a sympy expression."""
    return size.node.expr if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else sympy.sympify(size)


def as_affine(expression: Any) -> Affine | None:
    """Return a sympy expression as `scale * symbol + offset` with a positive scale, if it has that form."""
    if len(expression.free_symbols) != 1:
        return None
    (symbol,) = expression.free_symbols
    scale, offset = expression.coeff(symbol), expression.subs(symbol, 0)
    if scale.is_Integer and offset.is_Integer and scale > 0 and expression == scale * symbol + offset:
        return Affine(symbol, int(scale), int(offset))
    return None


def lengths_in(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the length of every axis of every input, as `x:0`, and each input that is an integer, under its name."""
    lengths: dict[str, Any] = {}
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor) and not value.is_nested:
            lengths |= {f"{name}:{axis}": length for axis, length in enumerate(value.shape)}
        elif isinstance(value, int | torch.SymInt) and not isinstance(value, bool):
            lengths[name] = value
    return lengths


def traced_lengths(captured: Captured, program: ExportedProgram) -> dict[str, Any]:
    """Return the inputs' lengths as sympy expressions, as traced in the captured program or its decomposition."""
    traced = dict(zip(captured.inputs, (node.meta.get("val") for node in user_inputs(program)), strict=True))
    return {name: expression_of(length) for name, length in lengths_in(traced).items()}


def traced_range(program: ExportedProgram, symbol: Any) -> tuple[int, int]:
    """Return a symbol's least and greatest value, taking a lower end of 2 to be 1.

    Tracing assumes that every size is at least 2, and capture's size_one.py finds where 1 really differs.
    """
    limits = program.range_constraints.get(symbol)
    if limits is None:
        return 1, UNBOUNDED
    return int(limits.lower) if limits.lower > 2 else 1, int(min(limits.upper, UNBOUNDED))


def _declared_range(program: ExportedProgram, symbol: Any) -> tuple[int, int]:
    """Return the range of a `Dim` that a program came with. One from 2 to a stated end is taken at its word."""
    low, high = traced_range(program, symbol)
    limits = program.range_constraints.get(symbol)
    if limits is not None and limits.lower == 2 and high < UNBOUNDED:
        low = 2
    return low, high


def _in_whole_steps(
    lengths: Mapping[str, Affine], steps: Mapping[str, int], examples: Mapping[str, int]
) -> dict[str, Affine]:
    """Rescale the variables, so that every value of one gives each of its axes a multiple of that axis's step."""
    periods: dict[Any, int] = {}
    for name, (variable, scale, _) in lengths.items():
        step = steps.get(name, 1)
        periods[variable] = math.lcm(periods.get(variable, 1), step // math.gcd(step, scale))
    rescaled = {}
    for name, (variable, scale, offset) in lengths.items():
        new_scale = scale * periods[variable]
        rescaled[name] = Affine(variable, new_scale, offset + (examples[name] - offset) % new_scale)
    return rescaled


def _leading_axis(name: str, linked: Sequence[str]) -> str:
    """Return the same axis of the first linked input, or `name` itself if its input is not linked."""
    tensor, _, axis = name.rpartition(":")
    return f"{linked[0]}:{axis}" if tensor in linked else name


def declare_axes(captured: Captured, program: ExportedProgram, untied: Collection[str] = ()) -> list[Axis]:
    """Return the dynamic axes. They share a size if the model links them, or tracing tied them and none is `untied`."""
    requested = {f"{name}:{axis}": axis_range for (name, axis), axis_range in captured.ranges.items()}
    examples = lengths_in(captured.inputs)
    lengths: dict[str, Affine] = {}
    for name, expression in traced_lengths(captured, program).items():
        if name in requested or expression.free_symbols:
            traced = None if name in untied else as_affine(expression)
            lengths[name] = traced or Affine(name, 1, 0)
    steps = {name: axis_range.step for name, axis_range in requested.items()}

    axes: dict[str, Axis] = {}
    sizes: dict[object, Size] = {}
    for name, length in _in_whole_steps(lengths, steps, examples).items():
        variable, scale, offset = length
        leader = axes.get(_leading_axis(name, captured.linked))
        if leader and (leader.scale, leader.offset) == (scale, offset):
            sizes.setdefault(variable, leader.size)
        if variable not in sizes:
            if name in requested:
                low, high = length.variable_range(*requested[name])
            else:
                low, high = _declared_range(program, variable)
            slot = len(set(sizes.values()))
            sizes[variable] = Size(slot, low, high, (examples[name] - offset) // scale)
        axes[name] = Axis(name, sizes[variable], scale, offset)
    return list(axes.values())
