"""A captured model to a program in the loop IR, with its inputs, outputs and state."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from opcarve.capture.graph.calls import Call
from opcarve.capture.graph.signature import user_inputs
from opcarve.capture.model import Captured
from opcarve.capture.sizes import AxisRange
from opcarve.errors import InputError
from opcarve.native.frontend.axes import Axis, declare_axes, lengths_in, traced_lengths
from opcarve.native.frontend.constant_uses import ConstantUse
from opcarve.native.frontend.decompose import decompose
from opcarve.native.frontend.domain import Domain, domain_of, symbols_of
from opcarve.native.frontend.draws import Draws
from opcarve.native.frontend.interpret import Interpreter, overwrite
from opcarve.native.frontend.quantization_points import QuantizationPoint
from opcarve.native.frontend.sizes import Sizes
from opcarve.native.frontend.state import State, Window
from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer, Shape
from opcarve.native.ir.building import Unsupported, assign, building, derive_from
from opcarve.native.ir.pairs import Complex
from opcarve.native.ir.program import Program


@dataclass
class Lowered:
    """One entry of a build, or one variant of an entry."""

    captured: Captured
    program: Program
    domain: Domain = field(default_factory=Domain)
    variant_of: str | None = None
    """The entry that this is a further variant of. Callers never see it."""
    holes: Sequence[str] = ()
    """The sizes in the entry's range that eager takes and no variant serves, with the reasons."""
    hole_free_ranges: Mapping[str, AxisRange] = field(default_factory=dict)
    """If there are holes, narrower ranges without any, by axis."""
    inputs: dict[str, Buffer] = field(default_factory=dict)
    """The tensors among the inputs."""
    outputs: list[Any] = field(default_factory=list)
    """A Buffer for each leaf of the result that is computed, and the value itself for one that is not."""
    numbers: set[Buffer] = field(default_factory=set)
    """The outputs that the model returns as Python numbers."""
    state: dict[str, Window] = field(default_factory=dict)
    """The stored tensors that this entry or another writes."""
    generator: Buffer | None = None
    """Set if it draws random numbers."""
    mutated: set[str] = field(default_factory=set)
    """The inputs that the model writes to."""
    derived: dict[Call, dict[str, None]] = field(default_factory=dict)
    refusals: dict[Call | None, str] = field(default_factory=dict)
    nodes: dict[Buffer, Node] = field(default_factory=dict)
    """The node of the decomposed graph whose value a buffer is."""
    constant_uses: list[ConstantUse] = field(default_factory=list)
    quantization_points: list[QuantizationPoint] = field(default_factory=list)

    @property
    def axes(self) -> Sequence[Axis]:
        return self.domain.axes

    def serves(self, inputs: Mapping[str, Any]) -> bool:
        return self.domain.unmet(lengths_in(inputs)) is None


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
    lowered: Lowered,
    program: ExportedProgram,
    names: dict[str, str],
    walker: Interpreter,
    values: list[Any],
    varying: Collection[int],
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
        elif (value is None or isinstance(value, int | float | str)) and len(lowered.outputs) not in varying:
            lowered.outputs.append(value)
        else:
            source = walker.tensor(value)
            port = Buffer(source.shape, _crossing(source.dtype), "output")
            assign(port, source)
            lowered.outputs.append(port)
            if not isinstance(value, torch.Tensor | Buffer | Complex):
                lowered.numbers.add(port)
    if walker.draws.made:
        lowered.generator = walker.draws.generator
        changes[lowered.generator] = walker.draws.generator_afterwards()
    overwrite(list(changes.items()))


def lower(
    captured: Captured, state: State | None = None, domain: Domain | None = None, varying: Collection[int] = ()
) -> Lowered:
    """Lower all that can be lowered. The program is whole only if `refusals` is empty.

    `state` is that of the whole build, where the model is one entry of several. Where it is one variant of several,
    it has a `domain` among the entry's axes, and the numbers at the `varying` places of its result become outputs.
    """
    program = decompose(captured.program, captured.calls)
    names = dict(zip((node.name for node in user_inputs(program)), captured.inputs, strict=True))
    domain = domain or domain_of(captured, program, declare_axes(captured, program))
    lowered = Lowered(captured, Program(axis_count=len(domain.axes)), domain)
    sizes = Sizes(symbols_of(domain.axes, domain.sizes, traced_lengths(captured, program)))
    state = state or State([program])
    evaluating = captured.module is not None and not any(each.training for each in captured.module.modules())
    walker = Interpreter(lowered.program, sizes, captured.calls, Draws(state.generator, allow_dropout=evaluating))
    lowered.derived, lowered.refusals, lowered.nodes = walker.derived, walker.refusals, walker.nodes
    lowered.constant_uses, lowered.quantization_points = walker.constant_uses, walker.quantization_points
    with building(lowered.program):
        arguments = _bind_inputs(lowered, program, names, walker, state)
        values = walker.run(program.graph_module, arguments)
        derive_from(None)
        try:
            if not lowered.refusals:
                _bind_outputs(lowered, program, names, walker, values, varying)
        except Unsupported as refusal:
            raise InputError(f"an output cannot be returned: {refusal}; convert it in the model") from refusal
    return lowered


def variants_of(entry: str, graphs: Mapping[str, Lowered]) -> dict[str, Lowered]:
    """Those of a build's graphs that serve one entry, in the order in which a run tries them."""
    return {key: each for key, each in graphs.items() if entry == (each.variant_of or key)}


def variant_for(entry: str, inputs: Mapping[str, Any], graphs: Mapping[str, Lowered]) -> str:
    """The key of the graph that a run takes for these inputs."""
    return next((key for key, each in variants_of(entry, graphs).items() if each.serves(inputs)), entry)
