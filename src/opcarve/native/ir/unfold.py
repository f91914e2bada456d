"""Looking through the loops that define a tensor, before fusion has joined them."""

from collections.abc import Callable

from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.index import positions
from opcarve.native.ir.program import Map, Program, Step
from opcarve.native.ir.values import Value


def copied(step: Step) -> Buffer | None:
    """The source, if the step copies a whole buffer as it is."""
    if not isinstance(step, Map) or not isinstance(value := step.store.value, Load):
        return None
    source = value.buffer
    is_whole = (source.shape, source.dtype) == (step.out.shape, step.out.dtype)
    return source if is_whole and value is Load(source, positions(step.store.variables)) else None


class Definitions:
    """The loops of the temporaries that are written once."""

    def __init__(self, program: Program) -> None:
        loops = (step for step in program.steps if isinstance(step, Map))
        self.loops = {step.out: step for step in loops if step.out.role == "temporary" and not step.out.pinned}

    def unfolded(self, value: Value, through: Callable[[Value], bool] = lambda _: True) -> Value:
        """What a load reads, for as long as `through` accepts the definition."""
        while isinstance(value, Load) and (step := self.loops.get(value.buffer)) and through(step.store.value):
            value = step.store.value_at(value.index)
        return value

    def behind_views(self, value: Value) -> Value:
        return self.unfolded(value, lambda definition: isinstance(definition, Load))
