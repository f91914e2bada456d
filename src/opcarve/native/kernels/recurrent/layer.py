"""A recurrent layer as a loop over time: tuned for float32 (recurrent.h), and in plain loops for float64."""

from collections.abc import Sequence

from opcarve.native import headers
from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, pinned_copy, update
from opcarve.native.ir.index import Index, ceil_divide, example, minimum, product, unflatten
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.program import JobField
from opcarve.native.ir.steps import Recurrent
from opcarve.native.ir.values import Value, apply, branch, ordered, reduce
from opcarve.native.kernels.driver import Driver, fit_float32, launch, matrix_pointer, operand, padded, pointer
from opcarve.native.kernels.formats.panels import loader_of
from opcarve.native.kernels.matmul.matmul_float import pack_at_run_time

_C = headers.constants("recurrent.h")


def _tuned(step: Recurrent) -> Buffer:
    length, sequences, directions, gates = step.inputs.shape
    width = step.weights.shape[2]
    grid = directions, (length + 1) * sequences, step.units

    def packed(matrices: Buffer) -> Buffer:
        return pack_at_run_time(views.move_axis(matrices, 1, 2))

    def for_each_sequence(first: Buffer) -> JobField:
        return pointer((directions, sequences), operand(first), lambda direction, sequence: (direction, sequence, 0))

    weights, included = step.packed or packed(step.weights), ["recurrent.h"]
    job: dict[str, JobField] = {
        "length": length,
        "sequences": sequences,
        "gates": gates,
        "width": width,
        "cell": f"OC_CELL_{step.cell.upper()}",
        "inputs": pointer(
            (directions, length * sequences),
            operand(step.inputs),
            lambda direction, row: (*unflatten(row, (length, sequences)), direction, 0),
        ),
        "first_hidden": for_each_sequence(step.first_hidden),
        "weights": matrix_pointer(directions, weights),
        "panel_bytes": example(product(weights.shape[2:])) * weights.dtype.itemsize,
    }
    if loader := loader_of(step.weight):
        job |= loader.job
        included.append(loader.header)
    if step.first_cell:
        job["first_cell"] = for_each_sequence(step.first_cell)
    if step.bias:
        job["bias"] = matrix_pointer(directions, operand(step.bias))
    if step.projection:
        job["projection"] = matrix_pointer(directions, packed(step.projection))
    row_floats = 2 * padded(step.units) + ceil_divide(gates, _C["OC_GATE_BLOCK"]) * _C["OC_GATE_BLOCK"]
    return launch(
        "recurrent",
        grid=grid,
        shape=step.shape(),
        place=lambda direction, row, unit: (*unflatten(row, (length + 1, sequences)), direction, unit),
        job=job,
        scratch=(minimum(sequences, _C["OC_SEQUENCES_TOGETHER"]) + 1) * row_floats + PANEL,
        flops=2 * length * sequences * (step.weights.count + (step.projection.count if step.projection else 0)),
        headers=included,
    )


def _sigmoid(x: Value) -> Value:
    return 1 / (1 + apply("exp", -x))


_CELL, _UNPROJECTED, _HIDDEN = range(3)
"""What the plain loops compute at each time, in this order."""


def _plain(step: Recurrent) -> Buffer:
    length, sequences, directions, _ = step.inputs.shape
    units, width, dtype = step.units, step.weights.shape[2], step.dtype()
    state_shape = directions, sequences, units
    history = pinned_copy(views.filled((length + 1, 3, *state_shape), 0, dtype))
    for part, first in ((_HIDDEN, step.first_hidden), (_CELL, step.first_cell)):
        if first:
            update(history, first.shape, lambda *at, part=part, first=first: ((0, part, *at), first[at]))

    def time_of(turn: Index, direction: Index) -> Index:
        return turn + direction * (length - 1 - 2 * turn)

    def advance(turn: Index, part: Index, direction: Index, sequence: Index, unit: Index) -> Value:
        def state(when: Index, which: int, at: Index = unit) -> Value:
            return history[when, which, direction, sequence, at]

        def given(gate: int) -> Value:
            return step.inputs[time_of(turn, direction), sequence, direction, gate * units + unit].to(dtype)

        def recurring(gate: int) -> Value:
            row = direction, gate * units + unit
            return reduce("add", [width], lambda k: step.weights[(*row, k)].to(dtype) * state(turn, _HIDDEN, k))

        def total(gate: int) -> Value:
            return given(gate) + recurring(gate)

        cell = state(turn, _CELL)
        if step.cell == "lstm":
            cell = _sigmoid(total(1)) * cell + _sigmoid(total(0)) * apply("tanh", total(2))
            result = _sigmoid(total(3)) * apply("tanh", state(turn + 1, _CELL))
        elif step.cell == "gru":
            assert step.bias
            fresh = apply("tanh", given(2) + _sigmoid(total(0)) * (recurring(2) + step.bias[direction, unit].to(dtype)))
            result = (state(turn, _HIDDEN) - fresh) * _sigmoid(total(1)) + fresh
        else:
            result = apply("tanh", total(0)) if step.cell == "tanh" else apply("maximum", total(0), 0)
        hidden = state(turn + 1, _UNPROJECTED)
        if matrix := step.projection:
            projected = reduce(
                "add", [units], lambda k: matrix[direction, unit, k].to(dtype) * state(turn + 1, _UNPROJECTED, k)
            )
            hidden = branch(ordered(unit, width - 1), projected, 0)
        return branch(ordered(part, _CELL), cell, branch(ordered(part, _UNPROJECTED), result, hidden))

    def change(turn: Index, *rest: Index) -> tuple[Sequence[Index], Value]:
        return (turn + 1, *rest), advance(turn, *rest)

    def element(time: Index, sequence: Index, direction: Index, unit: Index) -> Value:
        at = direction, sequence, unit
        hidden = history[(time_of(time, direction) + 1, _HIDDEN, *at)]
        return branch(ordered(length, time), history[(length, _CELL, *at)], hidden)

    update(history, (length, 3, *state_shape), change)
    return compute(step.shape(), element)


DRIVERS = Driver(Recurrent, _tuned, lambda step: fit_float32(*step.reads())), Driver(Recurrent, _plain)
