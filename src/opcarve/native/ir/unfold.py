"""Look through the loops that define a tensor, before fusion has joined them."""

from collections.abc import Callable

from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.index import positions
from opcarve.native.ir.program import Map, Program, Step
from opcarve.native.ir.values import Value


def copied(step: Step) -> Buffer | None:
    """Return the buffer that a step copies, if it copies the whole of one as it is."""
    if not isinstance(step, Map) or not isinstance(value := step.store.value, Load):
        return None
    source = value.buffer
    is_whole = (source.shape, source.dtype) == (step.out.shape, step.out.dtype)
    return source if is_whole and value is Load(source, positions(step.store.variables)) else None


class Definitions:
    """Knows the loop that defines each temporary that is written only once."""

    def __init__(self, program: Program) -> None:
        loops = (step for step in program.steps if isinstance(step, Map))
        self.loops = {step.out: step for step in loops if step.out.role == "temporary" and not step.out.pinned}

    def unfolded(self, value: Value, through: Callable[[Value], bool] = lambda _: True) -> Value:
        """Replace a load by the definition of its element, again and again for as long as `through` accepts that."""
        while isinstance(value, Load) and (step := self.loops.get(value.buffer)) and through(step.store.value):
            value = step.store.value_at(value.index)
        return value

    def behind_views(self, value: Value) -> Value:
        """Follow a load through the loops that only move elements."""
        return self.unfolded(value, lambda definition: isinstance(definition, Load))
