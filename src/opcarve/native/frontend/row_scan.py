"""The operator `scan_rows`, which takes the rows of a step in order through a recurrence, and its lowering to a loop.

`states` is a table [slots, floats] of recurrent states, and each row names a slot. Rows that share a slot are
consecutive tokens of one sequence: each reads what the one before it wrote. A recurrence owns some columns of the
table. It is a graph for one row, so a row's result cannot depend on how many others there are.

The operators are functional, but a build updates the table where it lies. So the table must be an input that only
they read, no two calls may share a column, and the model must end with `states.copy_(join_states(states, parts))`.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from opcarve.native.frontend.decompose import Table, decomposition_table
from opcarve.native.frontend.draws import Draws, new_generator
from opcarve.native.frontend.interpret import Interpreter
from opcarve.native.frontend.operands import as_buffer
from opcarve.native.frontend.sizes import Sizes
from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer, Shape
from opcarve.native.ir.building import (
    Unsupported,
    add,
    compute,
    current_program,
    derive_from,
    origin,
    pinned_copy,
    update,
    write_part,
)
from opcarve.native.ir.constants import known
from opcarve.native.ir.data_sizes import checked
from opcarve.native.ir.index import Index, at_most
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.offsets import flatten
from opcarve.native.ir.program import Computation, Jump, Label
from opcarve.native.ir.values import count
from opcarve.native.lowering.registry import aten, lowers, own_operator


def _product_as_sum(left: Tensor, right: Tensor) -> Tensor:
    return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)


_AS_LOOPS: Table = {aten.mm.default: _product_as_sum, aten.bmm.default: _product_as_sum}
"""For one row, a driver would take longer to lay out its operands than a loop takes to read them where they are."""


@dataclass(frozen=True, eq=False)
class Recurrence:
    """A functional graph from (state, *inputs, *constants) to (new state, *results), for a batch of one row.

    It has no convolution and no product with a weight matrix, since calibration could not see those inside the loop.
    """

    graph: GraphModule
    arguments: Sequence[Tensor]
    """A tensor of each argument's shape and dtype, on the meta device."""
    results: Sequence[Tensor]
    """The same for the results that follow the new state."""

    @property
    def state_shape(self) -> tuple[int, ...]:
        return tuple(self.arguments[0].shape[1:])

    @cached_property
    def decomposed(self) -> GraphModule:
        examples = [torch.empty_like(argument, device="cpu") for argument in self.arguments]
        with torch.no_grad():
            traced: GraphModule = make_fx(self.graph, decomposition_table() | _AS_LOOPS, tracing_mode="fake")(*examples)
        return traced


_RECURRENCES: dict[str, Recurrence] = {}
"""An operator's argument cannot be a graph, so a call names its recurrence."""


def register_recurrence(recurrence: Recurrence) -> str:
    """Return the name by which `scan_rows` knows a recurrence. It is a digest, so equal recurrences share it."""
    name = hashlib.sha256(repr((recurrence.graph.code, recurrence.arguments)).encode()).hexdigest()[:16]
    _RECURRENCES.setdefault(name, recurrence)
    return name


def _has_short_rows(shape: Sequence[Index]) -> bool:
    """Return whether the last axis cannot fill a vector, as a convolution's window cannot. It is then stored first."""
    return len(shape) > 1 and at_most(shape[-1], PANEL - 1)


def unpack_states(columns: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a recurrence's columns of the table as [slots, *shape]."""
    if _has_short_rows(shape):
        return torch.unflatten(columns, 1, (shape[-1], *shape[:-1])).movedim(1, -1)
    return torch.unflatten(columns, 1, shape)


def _pack_states(states: Tensor) -> Tensor:
    return (states.movedim(-1, 1) if _has_short_rows(states.shape[1:]) else states).flatten(1)


def _scan(
    recurrence: Recurrence, columns: Tensor, slots: Sequence[int], inputs: Sequence[Tensor], constants: Sequence[Tensor]
) -> list[Tensor]:
    states = list(unpack_states(columns, recurrence.state_shape).split(1))
    results = []
    for slot, *row in zip(slots, *(tensor.split(1) for tensor in inputs), strict=True):
        states[slot], *of_row = recurrence.graph.forward(states[slot], *row, *constants)
        results.append(of_row)
    joined = (torch.cat(result).contiguous() for result in zip(*results, strict=True))
    return [_pack_states(torch.cat(states)), *joined]


def _like_scan(states: Tensor, slots: Tensor, start: int, name: str, *_: Any) -> list[Tensor]:
    recurrence = _RECURRENCES[name]
    results = (states.new_empty((slots.shape[0], *like.shape[1:]), dtype=like.dtype) for like in recurrence.results)
    return [states.new_empty((states.shape[0], math.prod(recurrence.state_shape))), *results]


@own_operator("scan_rows", like=_like_scan)
def _scan_rows(
    states: Tensor, slots: Tensor, start: int, name: str, inputs: list[Tensor], constants: list[Tensor]
) -> list[Tensor]:
    """Return the new contents of the recurrence's columns, which begin at `start`, and then all rows' results."""
    recurrence, slot_list = _RECURRENCES[name], slots.tolist()
    for slot in slot_list:
        if not 0 <= slot < len(states):
            raise IndexError(f"slot {slot} is out of range for {len(states)} slots of recurrent state")
    columns = states.narrow(1, start, math.prod(recurrence.state_shape))
    if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in inputs):
        return _scan(recurrence, columns, slot_list, inputs, constants)
    # Gradients need every row's state. Computing those again keeps only one layer's in memory at a time.
    arguments = recurrence, columns.clone(), slot_list, inputs, constants
    results: list[Tensor] = checkpoint(_scan, *arguments, use_reentrant=False, preserve_rng_state=False)
    return results


@own_operator("join_states", like=lambda states, _: torch.empty_like(states))
def _join_states(states: Tensor, parts: list[Tensor]) -> Tensor:
    """Return the new table, given what `scan_rows` returned for all of its columns, in order."""
    return torch.cat(parts, 1).view_as(states)


def _stored_for_vectors(constant: Buffer) -> Buffer:
    """Store a constant as a state of its shape is stored, so that a loop reads both along the same axis."""
    if constant.known is None or not _has_short_rows(constant.shape) or constant.shape[-1] == 1:
        return constant
    return views.move_axis(known(constant.known.movedim(-1, 0)), 0, -1)


def _row_of(x: Buffer, row: Index) -> Buffer:
    return compute((1, *x.shape[1:]), lambda _, *index: x[(row, *index)])


def _write_row(target: Buffer, row: Index, values: Buffer) -> None:
    write_part(target, values.shape[1:], lambda *index: ((row, *index), values[(0, *index)]))


def _lower_recurrence(recurrence: Recurrence, arguments: Sequence[Buffer]) -> list[Buffer]:
    """Add the steps for one row, and credit them to the call that is being lowered."""
    program, call, sizes = current_program(), origin(), Sizes({})
    first_step = len(program.steps)
    interpreter = Interpreter(program, sizes, (), Draws(new_generator(), allow_dropout=False))
    values = interpreter.run(recurrence.decomposed, arguments)
    for reason in interpreter.refusals.values():
        raise Unsupported(reason)
    derive_from(call)
    for step in program.steps[first_step:]:
        if isinstance(step, Computation):
            step.origins = (call,)
    return [as_buffer(value, sizes) for value in values]


@lowers(torch.ops.opcarve.scan_rows.default)
def scan_rows(
    states: Buffer, slots: Buffer, start: int, name: str, inputs: Sequence[Buffer], constants: Sequence[Buffer]
) -> list[Buffer]:
    """Lower a loop over the rows, which writes each row's state straight into the table."""
    recurrence, (rows,) = _RECURRENCES[name], slots.shape
    if states.role != "input" or not at_most(1, rows):
        raise Unsupported("the states must be an input, and there must be at least one row")
    shape = recurrence.state_shape
    is_turned = _has_short_rows(shape)
    stored_shape = (1, shape[-1], *shape[:-1]) if is_turned else (1, *shape)
    constants = [_stored_for_vectors(constant) for constant in constants]
    results = [Buffer((rows, *like.shape[1:]), like.dtype, pinned=True) for like in recurrence.results]

    counter = pinned_copy(views.filled((), 0, torch.int64))
    add(next_row := Label())
    row = checked(counter[()], rows)
    # A slot that is out of range stops the run in this step, before another is written in its place.
    valid_slot = compute((), lambda: count(checked(slots[row], states.shape[0])), pinned=True)
    slot = checked(valid_slot[()], states.shape[0])
    # With the first column as data, and not in the C, all layers of a kind share their kernels.
    stored_start = Buffer((), torch.int64, "weight", data=lambda: torch.tensor(start))
    first_column = checked(stored_start[()], states.shape[1] - math.prod(shape) + 1)

    def place(index: Sequence[Index]) -> Shape:
        return slot, first_column + flatten(index, stored_shape)

    # This copy keeps fusion from moving a read of the slot past its write. `passes/slots.py` drops it afterwards.
    old = compute(stored_shape, lambda *index: states[place(index)], pinned=True)
    arguments = [views.move_axis(old, 1, -1) if is_turned else old, *(_row_of(x, row) for x in inputs), *constants]
    new, *of_row = _lower_recurrence(recurrence, arguments)
    for result, values in zip(results, of_row, strict=True):
        _write_row(result, row, values)
    stored = views.move_axis(new, -1, 1) if is_turned else new
    write_part(states, stored_shape, lambda *index: (place(index), stored[index]))

    update(counter, (), lambda: ((), counter[()] + 1))
    add(Jump(next_row, compute((), lambda: counter[()] >= count(rows), pinned=True), is_counted=True))
    columns = compute((states.shape[0], math.prod(shape)), lambda slot, column: states[slot, start + column])
    return [columns, *results]


@lowers(torch.ops.opcarve.join_states.default)
def join_states(states: Buffer, _parts: Sequence[Buffer]) -> Buffer:
    """The parts are already in their places."""
    return states
