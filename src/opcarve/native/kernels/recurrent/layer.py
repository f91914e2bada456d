"""The drivers for one recurrent layer: a tuned kernel for float32 (recurrent.h), and plain loops for float64."""

from collections.abc import Sequence

from opcarve.native import headers
from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, pinned_copy, update
from opcarve.native.ir.index import Index, ceil_divide, example, minimum, product
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.offsets import unflatten
from opcarve.native.ir.program import JobField
from opcarve.native.ir.steps import Recurrent
from opcarve.native.ir.values import Value, apply, branch, ordered, reduce
from opcarve.native.kernels.driver import Driver, fit_float32, launch, matrix_pointer, operand, padded, pointer
from opcarve.native.kernels.formats.panels import loader_of
from opcarve.native.kernels.matmul.matmul_float import pack_at_run_time

_CONSTANTS = headers.constants("recurrent.h")


def _with_kernel(step: Recurrent) -> Buffer:
    length, sequences, directions, gates = step.inputs.shape
    width = step.weights.shape[2]
    grid = directions, (length + 1) * sequences, step.units

    def packed(matrices: Buffer) -> Buffer:
        return pack_at_run_time(views.move_axis(matrices, 1, 2))

    def initial_state(first: Buffer) -> JobField:
        return pointer((directions, sequences), operand(first), lambda direction, sequence: (direction, sequence, 0))

    weights = step.packed or packed(step.weights)
    kernel_headers = ["recurrent.h"]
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
        "first_hidden": initial_state(step.first_hidden),
        "weights": matrix_pointer(directions, weights),
        "panel_bytes": example(product(weights.shape[2:])) * weights.dtype.itemsize,
    }
    if loader := loader_of(step.weight):
        job |= loader.job
        kernel_headers.append(loader.header)
    if step.first_cell:
        job["first_cell"] = initial_state(step.first_cell)
    if step.bias:
        job["bias"] = matrix_pointer(directions, operand(step.bias))
    if step.projection:
        job["projection"] = matrix_pointer(directions, packed(step.projection))
    # A row of the scratch is a sequence's hidden state, its cell and its sums. The multiply loops may write one more.
    gate_block = _CONSTANTS["OC_GATE_BLOCK"]
    row_floats = 2 * padded(step.units) + ceil_divide(gates, gate_block) * gate_block
    return launch(
        "recurrent",
        grid=grid,
        shape=step.shape(),
        place=lambda direction, row, unit: (*unflatten(row, (length + 1, sequences)), direction, unit),
        job=job,
        scratch=(minimum(sequences, _CONSTANTS["OC_MAX_SEQUENCES"]) + 1) * row_floats + PANEL,
        flops=2 * length * sequences * (step.weights.count + (step.projection.count if step.projection else 0)),
        headers=kernel_headers,
    )


def _sigmoid(x: Value) -> Value:
    return 1 / (1 + apply("exp", -x))


_PARTS = 3
_CELL, _UNPROJECTED, _HIDDEN = range(_PARTS)
"""The plain loops compute these parts of the state at each time step, in this order."""


def _in_loops(step: Recurrent) -> Buffer:
    """Fill in a history of the state, one iteration after another, and read the results from it."""
    length, sequences, directions, _ = step.inputs.shape
    units = step.units
    width = step.weights.shape[2]
    dtype = step.dtype()
    state_shape = directions, sequences, units
    history = pinned_copy(views.filled((length + 1, _PARTS, *state_shape), 0, dtype))
    for part, first in ((_HIDDEN, step.first_hidden), (_CELL, step.first_cell)):
        if first:
            update(history, first.shape, lambda *index, part=part, first=first: ((0, part, *index), first[index]))

    def time_of(iteration: Index, direction: Index) -> Index:
        """Return the time step of an iteration. The backward direction starts from the last."""
        return iteration + direction * (length - 1 - 2 * iteration)

    def advance(iteration: Index, part: Index, direction: Index, sequence: Index, unit: Index) -> Value:
        """Return one part of a unit's next state. It may read the parts that come before it."""

        def state(moment: Index, state_part: int, state_unit: Index = unit) -> Value:
            return history[moment, state_part, direction, sequence, state_unit]

        def from_input(gate: int) -> Value:
            return step.inputs[time_of(iteration, direction), sequence, direction, gate * units + unit].to(dtype)

        def from_hidden(gate: int) -> Value:
            row = direction, gate * units + unit
            return reduce("add", [width], lambda k: step.weights[(*row, k)].to(dtype) * state(iteration, _HIDDEN, k))

        def total(gate: int) -> Value:
            return from_input(gate) + from_hidden(gate)

        cell = state(iteration, _CELL)
        if step.cell == "lstm":
            input_gate, forget_gate, cell_gate, output_gate = range(4)
            cell = _sigmoid(total(forget_gate)) * cell + _sigmoid(total(input_gate)) * apply("tanh", total(cell_gate))
            result = _sigmoid(total(output_gate)) * apply("tanh", state(iteration + 1, _CELL))
        elif step.cell == "gru":
            assert step.bias
            reset_gate, update_gate, new_gate = range(3)
            recurrent = from_hidden(new_gate) + step.bias[direction, unit].to(dtype)
            candidate = apply("tanh", from_input(new_gate) + _sigmoid(total(reset_gate)) * recurrent)
            result = (state(iteration, _HIDDEN) - candidate) * _sigmoid(total(update_gate)) + candidate
        else:
            result = apply("tanh", total(0)) if step.cell == "tanh" else apply("maximum", total(0), 0)
        hidden = state(iteration + 1, _UNPROJECTED)
        if matrix := step.projection:
            projected = reduce(
                "add", [units], lambda k: matrix[direction, unit, k].to(dtype) * state(iteration + 1, _UNPROJECTED, k)
            )
            hidden = branch(ordered(unit, width - 1), projected, 0)
        return branch(ordered(part, _CELL), cell, branch(ordered(part, _UNPROJECTED), result, hidden))

    def change(iteration: Index, *rest: Index) -> tuple[Sequence[Index], Value]:
        return (iteration + 1, *rest), advance(iteration, *rest)

    def element(time: Index, sequence: Index, direction: Index, unit: Index) -> Value:
        """Return a hidden state, or after the last time step the final cell."""
        position = direction, sequence, unit
        hidden = history[(time_of(time, direction) + 1, _HIDDEN, *position)]
        return branch(ordered(length, time), history[(length, _CELL, *position)], hidden)

    update(history, (length, _PARTS, *state_shape), change)
    return compute(step.shape(), element)


DRIVERS = Driver(Recurrent, _with_kernel, lambda step: fit_float32(*step.reads())), Driver(Recurrent, _in_loops)
