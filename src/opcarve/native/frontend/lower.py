"""Lower one captured graph to a program in the IR, with its inputs, outputs and state."""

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
from opcarve.native.frontend import row_scan  # noqa: F401  (It registers its lowerings.)
from opcarve.native.frontend.axes import Axis, declare_axes, lengths_in, traced_lengths
from opcarve.native.frontend.constant_uses import ConstantUse
from opcarve.native.frontend.control_flow import overwrite
from opcarve.native.frontend.domain import Domain, domain_of, symbols_of
from opcarve.native.frontend.draws import Draws
from opcarve.native.frontend.interpret import Interpreter
from opcarve.native.frontend.operands import as_buffer
from opcarve.native.frontend.quantization_points import QuantizationPoint
from opcarve.native.frontend.sizes import Sizes
from opcarve.native.frontend.state import State, StateView
from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer, Shape
from opcarve.native.ir.building import Unsupported, assign, building, derive_from
from opcarve.native.ir.pairs import Complex
from opcarve.native.ir.program import Program


@dataclass
class Lowered:
    """One entry of a build, or one variant of an entry, as a program with all that later stages must know of it."""

    captured: Captured
    decomposed: ExportedProgram
    """The functional graph that `program` was lowered from. Calibration and verification run it."""
    program: Program
    domain: Domain = field(default_factory=Domain)
    variant_of: str | None = None
    """The entry that this is a further variant of. Callers never see such a variant."""
    holes: Sequence[str] = ()
    """The sizes in the entry's range that eager takes and no variant serves, with the reasons."""
    hole_free_ranges: Mapping[str, AxisRange] = field(default_factory=dict)
    """If there are holes, smaller ranges without any, by axis."""
    inputs: dict[str, Buffer] = field(default_factory=dict)
    """The tensors among the inputs, by name."""
    outputs: list[Any] = field(default_factory=list)
    """A Buffer for each leaf of the result that is computed, and the value itself for one that is constant."""
    numbers: set[Buffer] = field(default_factory=set)
    """The outputs that the model returns as Python numbers."""
    state: dict[str, StateView] = field(default_factory=dict)
    """The stored tensors that this entry or another writes, by name."""
    generator: Buffer | None = None
    """The state of the random number generator, if the program draws from it."""
    mutated: set[str] = field(default_factory=set)
    """The names of the inputs that the model writes to."""
    derived: dict[Call, dict[str, None]] = field(default_factory=dict)
    """For each call, the operators that it became and that run at run time, as an ordered set."""
    refusals: dict[Call | None, str] = field(default_factory=dict)
    """Why each refused call cannot be lowered. A refusal that no call is to blame for is under None."""
    nodes: dict[Buffer, Node] = field(default_factory=dict)
    """For each buffer that is the value of a node of the decomposed graph, that node."""
    constant_uses: list[ConstantUse] = field(default_factory=list)
    quantization_points: list[QuantizationPoint] = field(default_factory=list)

    @property
    def axes(self) -> Sequence[Axis]:
        return self.domain.axes

    def serves(self, inputs: Mapping[str, Any]) -> bool:
        """Return whether the sizes of these inputs are in this variant's domain."""
        return self.domain.unmet(lengths_in(inputs)) is None


def _io_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which callers pass such a tensor. Neither C nor NumPy has bfloat16."""
    return torch.float32 if dtype == torch.bfloat16 else dtype


def _expanded(value: Buffer, shape: Shape) -> Buffer:
    """Broadcast a mutated tensor's new value. For `target.copy_(source)`, the graph returns the source as it is."""
    return value if value.shape == shape else views.expand(value, shape)


class _Binder:
    """Ties the placeholders and the results of a decomposed graph to the buffers of a program."""

    def __init__(self, lowered: Lowered, interpreter: Interpreter, state: State) -> None:
        self._lowered = lowered
        self._interpreter = interpreter
        self._state = state
        placeholders = [node.name for node in user_inputs(lowered.decomposed)]
        self._input_names = dict(zip(placeholders, lowered.captured.inputs, strict=True))

    def bind_inputs(self) -> list[Any]:
        """Return the interpreter's value for each placeholder."""
        decomposed = self._lowered.decomposed
        signature = decomposed.graph_signature
        stored = {**decomposed.state_dict, **decomposed.constants}
        written = {*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()}
        arguments: list[Any] = []
        for spec, node in zip(signature.input_specs, decomposed.graph.find_nodes(op="placeholder"), strict=True):
            traced = node.meta.get("val")
            if spec.kind is InputKind.TOKEN:
                arguments.append(None)
            elif spec.target:
                arguments.append(self._bind_stored(spec.target, stored.get(spec.target), traced, written))
            elif spec.kind is InputKind.USER_INPUT and isinstance(traced, torch.Tensor):
                arguments.append(self._bind_tensor_input(node))
            else:
                arguments.append(traced)
        return arguments

    def _bind_stored(self, name: str, value: Any, traced: Any, written: Collection[str]) -> Any:
        """Return the value of a parameter, a buffer or a constant: a part of the state, or else the tensor itself."""
        if view := self._state.view_of(value):
            self._lowered.state[name] = view
            return view.read()
        if name in written:
            # The state holds every written tensor that it can, so the calls that write this one will be refused.
            return self._interpreter.stand_in(traced)
        return value

    def _bind_tensor_input(self, node: Node) -> Any:
        name = self._input_names[node.name]
        value = self._interpreter.stand_in(node.meta["val"])
        if isinstance(value, Buffer):
            self._lowered.inputs[name] = Buffer(value.shape, _io_dtype(value.dtype), "input")
            return views.convert(self._lowered.inputs[name], value.dtype)
        # A call that reads such an input is refused, and says why. Without one, nothing else would.
        if all(user.op == "output" for user in node.users):
            self._lowered.refusals[None] = f"the input {name} is of a type that is not supported"
        return value

    def bind_outputs(self, values: Sequence[Any], varying: Collection[int]) -> None:
        """Copy the graph's results to the outputs, and then to the inputs and the state that the model mutates."""
        lowered, sizes, draws = self._lowered, self._interpreter.sizes, self._interpreter.draws
        new_contents: dict[Buffer, Buffer] = {}
        for spec, value in zip(lowered.decomposed.graph_signature.output_specs, values, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                self._bind_output(value, varies=len(lowered.outputs) in varying)
            elif spec.kind is OutputKind.USER_INPUT_MUTATION:
                name = self._input_names[str(spec.target)]
                lowered.mutated.add(name)
                target = lowered.inputs[name]
                new_contents[target] = _expanded(as_buffer(value, sizes), target.shape)
            elif spec.kind is not OutputKind.TOKEN:
                view = lowered.state[str(spec.target)]
                before = new_contents.get(view.buffer, view.buffer)
                new_contents[view.buffer] = view.written(before, _expanded(as_buffer(value, sizes), view.shape))
        if draws.count:
            lowered.generator = draws.generator
            new_contents[draws.generator] = draws.advanced_generator()
        overwrite(new_contents)

    def _bind_output(self, value: Any, *, varies: bool) -> None:
        is_constant = value is None or isinstance(value, int | float | str)
        if is_constant and not varies:
            self._lowered.outputs.append(value)
            return
        source = as_buffer(value, self._interpreter.sizes)
        output = Buffer(source.shape, _io_dtype(source.dtype), "output")
        assign(output, source)
        self._lowered.outputs.append(output)
        if not isinstance(value, torch.Tensor | Buffer | Complex):
            self._lowered.numbers.add(output)


def _is_in_eval_mode(captured: Captured) -> bool:
    return captured.module is not None and not any(module.training for module in captured.module.modules())


def lower(
    captured: Captured,
    decomposed: ExportedProgram,
    state: State | None = None,
    domain: Domain | None = None,
    varying: Collection[int] = (),
) -> Lowered:
    """Lower all that can be lowered of a model's decomposed program. The result is whole only if it has no `refusals`.

    `state` is that of the whole build, where the model is one entry of several. Where it is one variant of several,
    it has a `domain` among the entry's axes, and the numbers at the `varying` positions of its result become outputs.
    """
    domain = domain or domain_of(captured, decomposed, declare_axes(captured, decomposed))
    state = state or State([decomposed])
    program = Program(axis_count=len(domain.axes), lineages=state.lineages)
    sizes = Sizes(symbols_of(domain.axes, domain.sizes, traced_lengths(captured, decomposed)))
    draws = Draws(state.generator, allow_dropout=_is_in_eval_mode(captured))
    interpreter = Interpreter(program, sizes, captured.calls, draws)
    lowered = Lowered(
        captured,
        decomposed,
        program,
        domain,
        # The interpreter fills these in as it goes.
        derived=interpreter.derived,
        refusals=interpreter.refusals,
        nodes=interpreter.nodes,
        constant_uses=interpreter.constant_uses,
        quantization_points=interpreter.quantization_points,
    )
    binder = _Binder(lowered, interpreter, state)
    with building(program):
        values = interpreter.run(decomposed.graph_module, binder.bind_inputs())
        derive_from(None)
        if not lowered.refusals:
            try:
                binder.bind_outputs(values, varying)
            except Unsupported as refusal:
                raise InputError(f"an output cannot be returned: {refusal}; convert it in the model") from refusal
    return lowered


def variants_of(entry: str, graphs: Mapping[str, Lowered]) -> dict[str, Lowered]:
    """Return those of a build's graphs that serve one entry, in the order in which a run tries them."""
    return {key: lowered for key, lowered in graphs.items() if entry == (lowered.variant_of or key)}


def variant_for(entry: str, inputs: Mapping[str, Any], graphs: Mapping[str, Lowered]) -> str:
    """Return the key of the graph that a run takes for these inputs."""
    return next((key for key, lowered in variants_of(entry, graphs).items() if lowered.serves(inputs)), entry)
