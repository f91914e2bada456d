"""The dynamic axes of an entry, as its callers see them."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import sympy
import torch
from numpy.typing import NDArray
from torch.export import ExportedProgram

from opcarve.capture.graph.signature import user_inputs
from opcarve.capture.model import Captured
from opcarve.native.ir.index import UNBOUNDED, Index, Size

Sized = TypeVar("Sized", int, NDArray[np.int64])
Line = tuple[Any, int, int]
"""A length as `(size, scale, offset)`, where the size is one of torch's symbols or an axis's name."""


@dataclass(frozen=True)
class Axis:
    """A dynamic axis of an input, whose length is `scale * size + offset`."""

    name: str
    size: Size
    scale: int
    offset: int

    def length(self, size: Sized) -> Sized:
        return self.scale * size + self.offset

    @property
    def symbolic_length(self) -> Index:
        return self.scale * self.size + self.offset

    def sizes_within(self, low: int, high: int) -> tuple[int, int]:
        """The least and the greatest size at which the length is from `low` to `high`."""
        return -((self.offset - low) // self.scale), (high - self.offset) // self.scale


def expression_of(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else sympy.sympify(size)


def as_line(expression: Any) -> Line | None:
    """The symbol, the scale and the offset, if the expression is `scale * symbol + offset` with a positive scale."""
    if len(expression.free_symbols) != 1:
        return None
    (symbol,) = expression.free_symbols
    scale, offset = expression.coeff(symbol), expression.subs(symbol, 0)
    if scale.is_Integer and offset.is_Integer and scale > 0 and expression == scale * symbol + offset:
        return symbol, int(scale), int(offset)
    return None


def lengths_in(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The length of every axis of every input, as `x:0`, and each whole number among the inputs under its own name."""
    lengths: dict[str, Any] = {}
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor) and not value.is_nested:
            lengths |= {f"{name}:{axis}": length for axis, length in enumerate(value.shape)}
        elif isinstance(value, int | torch.SymInt) and not isinstance(value, bool):
            lengths[name] = value
    return lengths


def traced_lengths(captured: Captured, program: ExportedProgram) -> dict[str, Any]:
    """`lengths_in` the inputs as sympy expressions. `program` is the captured one, decomposed."""
    traced = dict(zip(captured.inputs, (node.meta.get("val") for node in user_inputs(program)), strict=True))
    return {name: expression_of(length) for name, length in lengths_in(traced).items()}


def traced_range(program: ExportedProgram, symbol: Any) -> tuple[int, int]:
    """Tracing assumes that sizes are at least 2, and `capture/size_one.py` finds where 1 differs."""
    limits = program.range_constraints.get(symbol)
    if limits is None:
        return 1, UNBOUNDED
    return int(limits.lower) if limits.lower > 2 else 1, int(min(limits.upper, UNBOUNDED))


def _own_range(program: ExportedProgram, symbol: Any) -> tuple[int, int]:
    """Of a program that came with its own `Dim`s. One that says it starts at 2 and has an end is taken at its word."""
    low, high = traced_range(program, symbol)
    limits = program.range_constraints.get(symbol)
    return (2 if limits is not None and limits.lower == 2 and high < UNBOUNDED else low), high


def _in_steps(lines: Mapping[str, Line], steps: Mapping[str, int], examples: Mapping[str, int]) -> dict[str, Line]:
    """The lines in terms of sizes that count whole steps, so that every size gives each axis a multiple of its step."""
    periods: dict[Any, int] = {}
    for name, (key, scale, _) in lines.items():
        step = steps.get(name, 1)
        periods[key] = math.lcm(periods.get(key, 1), step // math.gcd(step, scale))
    return {
        name: (key, scale * periods[key], offset + (examples[name] - offset) % (scale * periods[key]))
        for name, (key, scale, offset) in lines.items()
    }


def declare_axes(captured: Captured, program: ExportedProgram, apart: Collection[str] = ()) -> list[Axis]:
    """Axes share a size if tracing tied them or the model links them, unless they are named in `apart`."""
    asked = {f"{name}:{axis}": limits for (name, axis), limits in captured.ranges.items()}
    examples = lengths_in(captured.inputs)
    axes: dict[str, Axis] = {}
    sizes: dict[object, Size] = {}
    lines = {
        name: (name not in apart and as_line(expression)) or (name, 1, 0)
        for name, expression in traced_lengths(captured, program).items()
        if name in asked or expression.free_symbols
    }
    steps = {name: limits.step for name, limits in asked.items()}
    for name, (key, scale, offset) in _in_steps(lines, steps, examples).items():
        twin = axes.get(_linked_axis(name, captured.linked))
        if twin and (twin.scale, twin.offset) == (scale, offset):
            sizes.setdefault(key, twin.size)
        if key not in sizes:
            if name in asked:
                low, high = -((offset - asked[name][0]) // scale), (asked[name][1] - offset) // scale
            else:
                low, high = _own_range(program, key)
            sizes[key] = Size(len(set(sizes.values())), low, high, (examples[name] - offset) // scale)
        axes[name] = Axis(name, sizes[key], scale, offset)
    return list(axes.values())


def _linked_axis(name: str, linked: Sequence[str]) -> str:
    """The same axis of the first linked input, or `name` itself."""
    tensor, _, axis = name.rpartition(":")
    return f"{linked[0]}:{axis}" if tensor in linked else name
