"""A captured model to a program in the loop IR, with its inputs, outputs and state."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from opcarve.capture.calls import Call
from opcarve.capture.failures import readable_guard
from opcarve.capture.model import Captured
from opcarve.errors import InputError
from opcarve.native.frontend.decompose import decompose
from opcarve.native.frontend.interpret import Interpreter, overwrite
from opcarve.native.frontend.readings import Reading
from opcarve.native.frontend.sizes import Axis, declare_inputs, guard_condition
from opcarve.native.frontend.state import State, Window
from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer, Shape
from opcarve.native.ir.building import Unsupported, assign, building, compute, derive_from, origin
from opcarve.native.ir.pairs import Complex
from opcarve.native.ir.program import Program
from opcarve.native.ir.values import Checked, Value, is_constant
from opcarve.torch_private.symbolic_sizes import size_guards

SIZE_GUARD = "the model was traced for sizes where"


@dataclass
class Lowered:
    """One entry of a build."""

    captured: Captured
    program: Program
    axes: list[Axis] = field(default_factory=list)
    inputs: dict[str, Buffer] = field(default_factory=dict)
    """The tensors among the inputs."""
    outputs: list[Any] = field(default_factory=list)
    """A Buffer for each leaf of the result that is computed, and the value itself for one that is not."""
    numbers: set[Buffer] = field(default_factory=set)
    """The outputs that the model returns as Python numbers."""
    state: dict[str, Window] = field(default_factory=dict)
    """The stored tensors that this entry or another writes."""
    mutated: set[str] = field(default_factory=set)
    """The inputs that the model writes to."""
    derived: dict[Call, dict[str, None]] = field(default_factory=dict)
    refusals: dict[Call | None, str] = field(default_factory=dict)
    nodes: dict[Buffer, Node] = field(default_factory=dict)
    """The node of the decomposed graph whose value a buffer is."""
    readings: list[Reading] = field(default_factory=list)


def _crossing(dtype: torch.dtype) -> torch.dtype:
    """Neither C nor NumPy has bfloat16, so it crosses as float32."""
    return torch.float32 if dtype == torch.bfloat16 else dtype


def _bind_inputs(
    lowered: Lowered, program: ExportedProgram, names: dict[str, str], walker: Interpreter, state: State
) -> list[Any]:
    signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
    changed = {*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()}
    arguments: list[Any] = []
    for spec, node in zip(signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
        traced = node.meta.get("val")
        value: Any = stored.get(spec.target) if spec.target else traced
        if spec.kind is InputKind.TOKEN:
            value = None
        elif window := state.window_of(value) if spec.target else None:
            lowered.state[str(spec.target)], value = window, window.read()
        elif spec.target in changed:  # The state holds every other, so the calls that write this one are refused.
            value = walker.stand_in(traced)
        elif spec.kind is InputKind.USER_INPUT and isinstance(traced, torch.Tensor):
            value = walker.stand_in(traced)
            if isinstance(value, Buffer):
                port = lowered.inputs[names[node.name]] = Buffer(value.shape, _crossing(value.dtype), "input")
                value = views.convert(port, value.dtype)
            elif not node.users or all(user.op == "output" for user in node.users):
                walker.refusals[None] = (
                    f"the input {names.get(node.name, node.name)} is of a type that is not supported"
                )
        arguments.append(value)
    return arguments


def _broadcast(value: Buffer, shape: Shape) -> Buffer:
    """Of `target.copy_(source)`, a functional graph returns the source as it is, which may be smaller."""
    return value if value.shape == shape else views.expand(value, shape)


def _bind_outputs(
    lowered: Lowered, program: ExportedProgram, names: dict[str, str], walker: Interpreter, values: list[Any]
) -> None:
    changes: dict[Buffer, Buffer] = {}
    for spec, value in zip(program.graph_signature.output_specs, values, strict=True):
        if spec.kind is OutputKind.TOKEN:
            continue
        if spec.kind is OutputKind.USER_INPUT_MUTATION:
            lowered.mutated.add(names[str(spec.target)])
            port = lowered.inputs[names[str(spec.target)]]
            changes[port] = _broadcast(walker.tensor(value), port.shape)
        elif spec.kind is not OutputKind.USER_OUTPUT:
            window = lowered.state[str(spec.target)]
            before = changes.get(window.buffer, window.buffer)
            changes[window.buffer] = window.written(before, _broadcast(walker.tensor(value), window.shape))
        elif value is None or isinstance(value, int | float | str):
            lowered.outputs.append(value)
        else:
            source = walker.tensor(value)
            port = Buffer(source.shape, _crossing(source.dtype), "output")
            assign(port, source)
            lowered.outputs.append(port)
            if not isinstance(value, torch.Tensor | Buffer | Complex):
                lowered.numbers.add(port)
    overwrite(list(changes.items()))


def size_conditions(lowered: Lowered, shapes: Mapping[str, Any]) -> Iterator[tuple[Value, str]]:
    """What tracing assumed of the inputs' sizes, as conditions on `shapes`, each with its message."""
    for guard in size_guards(lowered.captured.program) if lowered.axes else ():
        # Callers' buffers are contiguous, so what tracing assumed of strides is not theirs to meet.
        if ".stride()" not in guard and ".storage_offset()" not in guard:
            yield guard_condition(guard, shapes), f"{SIZE_GUARD} {readable_guard(guard)}; use such sizes"


def _check_guards(lowered: Lowered) -> None:
    shapes: dict[str, Any] = {axis.name: axis.scale * axis.size + axis.offset for axis in lowered.axes}
    shapes |= {name: buffer.shape for name, buffer in lowered.inputs.items()}
    for holds, problem in size_conditions(lowered, shapes):
        if not is_constant(holds, True):
            compute((), lambda holds=holds, problem=problem: Checked(holds, holds, problem, origin()), pinned=True)


def lower(captured: Captured, state: State | None = None) -> Lowered:
    """Lower all that can be lowered. The program is whole only if `refusals` is empty.

    `state` is that of the whole build, where the model is one entry of several.
    """
    program = decompose(captured.program, captured.calls)
    nodes = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    placeholders = [node for spec, node in nodes if spec.kind is InputKind.USER_INPUT]
    names = dict(zip((node.name for node in placeholders), captured.inputs, strict=True))
    sizes = declare_inputs(captured, program, {names[node.name]: node.meta.get("val") for node in placeholders})
    lowered = Lowered(captured, Program(), sizes.axes)
    walker = Interpreter(lowered.program, sizes, captured.calls)
    lowered.derived, lowered.refusals, lowered.nodes = walker.derived, walker.refusals, walker.nodes
    lowered.readings = walker.readings
    with building(lowered.program):
        arguments = _bind_inputs(lowered, program, names, walker, state or State([program]))
        _check_guards(lowered)
        values = walker.run(program.graph_module, arguments)
        derive_from(None)
        try:
            if not lowered.refusals:
                _bind_outputs(lowered, program, names, walker, values)
        except Unsupported as refusal:
            raise InputError(f"an output cannot be returned: {refusal}; convert it in the model") from refusal
    return lowered


def lower_entries(entries: Mapping[str, Captured]) -> dict[str, Lowered]:
    state = State(decompose(each.program, each.calls) for each in entries.values())
    return {name: lower(captured, state) for name, captured in entries.items()}
