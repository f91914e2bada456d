"""A module and its examples to an exported program, with the sizes that the user asked for."""

import dataclasses
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from functools import partial
from io import StringIO
from traceback import StackSummary, walk_tb
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.utils.rnn import PackedSequence

from opcarve.capture.eager.failures import (
    current_location,
    failed_at,
    failed_in_library,
    failure,
    in_input_names,
    location,
)
from opcarve.capture.eager.index_checks import checking_indices
from opcarve.capture.eager.model import EagerModel
from opcarve.capture.eager.runs import call_repeatably
from opcarve.capture.export.diagnosis import quantisation_route
from opcarve.capture.export.known_values import KnownValues
from opcarve.capture.export.tracing_mode import Assistant
from opcarve.capture.graph.overlap import overlapping_state_problem, without_aliasing
from opcarve.capture.graph.signature import state_of
from opcarve.capture.sizes import Ranges, require_input, require_rank, resized
from opcarve.capture.state.containers import Snapshot
from opcarve.capture.state.frozen import frozen_state
from opcarve.capture.state.reachable import reachable_containers
from opcarve.capture.state.rotary import dynamic_rope_as_state
from opcarve.capture.state.tracking import PythonState, data_assignment, export_with_state
from opcarve.common.torch_private.data_sizes import batches_may_be_empty
from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.programs import storage_of
from opcarve.common.torch_private.recurrent import recurrent_layers_whole
from opcarve.common.torch_private.symbolic_sizes import locating_guards
from opcarve.common.torch_private.tracing import (
    DataDependentOutputException,
    buffer_assignments_ignored,
    exporting,
    fixed_sizes,
    full_stack_traces,
)
from opcarve.errors import InputError, listed

log = logging.getLogger(__name__)

_SPECIALISED = "specialized it to be a constant"
_ASKS_FOR_VALUES = GuardOnDataDependentSymNode, DataDependentOutputException


@contextmanager
def quiet_torch() -> Iterator[None]:
    """torch logs a traceback and prints the partial graph before it raises; our one message says the same."""
    if log.isEnabledFor(logging.DEBUG):
        yield
        return
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(level)


def _tensors(source: EagerModel) -> dict[str, torch.Tensor]:
    return {name: leaf for name, leaf in source.leaves().items() if isinstance(leaf, torch.Tensor)}


def spread_ranges(source: EagerModel, ranges: Ranges) -> Ranges:
    """Check the ranges, and extend each to the inputs that share its axis."""
    tensors, spread = _tensors(source), {}
    for (name, axis), limits in ranges.items():
        require_input("--dynamic", name, tensors)
        if not -tensors[name].dim() <= axis < tensors[name].dim():
            raise InputError(f"--dynamic: {name} has {tensors[name].dim()} axes, counted from 0; choose one of them")
        together = source.linked if name in source.linked else [name]
        spread.update({(other, axis % tensors[name].dim()): limits for other in together})
    return spread


def with_sizes(source: EagerModel, shapes: Mapping[str, tuple[int, ...]], ranges: Ranges) -> EagerModel:
    """Resize the examples to the shapes, and then into the ranges."""
    tensors = _tensors(source)
    wanted = {name: list(tensor.shape) for name, tensor in tensors.items()}
    for name, shape in shapes.items():
        require_input("--shape", name, tensors)
        require_rank(name, shape, wanted[name])
        wanted[name] = list(shape)
    for (name, axis), limits in ranges.items():
        wanted[name][axis] = limits.traceable(wanted[name][axis])
    sizes = iter(wanted.values())
    examples = without_aliasing((source.args, source.kwargs), (*source.module.parameters(), *source.module.buffers()))
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda example: resized(example, next(sizes)), examples)
    return dataclasses.replace(source, args=args, kwargs=kwargs)


def _check_names(module: torch.nn.Module) -> None:
    """torch.fx writes a weight's name into Python source without escaping it, and fails later with a SyntaxError."""
    for name, _ in (*module.named_parameters(), *module.named_buffers()):
        if re.search(r'["\\\n\r]', name):
            raise InputError(f"torch.fx cannot take a double quote, backslash or line break in {name!r}; rename it")


def _holds_packed_sequence(error: Exception) -> bool:
    """Whether the function that raised was working on one."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__) if frame.f_code.co_filename.endswith("rnn.py")]
    return any(isinstance(value, PackedSequence) for frame in frames for value in frame.f_locals.values())


class ExportError(InputError):
    """`torch.export` failed. It fails in the same way at all sizes that meet the `guards`."""

    def __init__(self, message: str, guards: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.guards = guards


class FixedAxisError(ExportError):
    """Tracing fixed an axis that was to be dynamic."""


def _why_not(module: torch.nn.Module, error: Exception, fixed: list[tuple[str, int, StackSummary]]) -> str:
    if _holds_packed_sequence(error):
        return (
            f"it cannot trace packed sequences{failed_at(error)}; run the layer on the padded batch and mask its "
            "output, or if it is bidirectional, on one sequence at a time with a --dynamic length"
        )
    if isinstance(error, DataDependentOutputException):
        return (
            f"a call needs {error.func}, which makes a Python value of a tensor's values{failed_at(error)}; "
            "write that line with operators that give tensors"
        )
    if isinstance(error, GuardOnDataDependentSymNode):
        remedy = "use torch.where or torch.cond there, or state what holds with torch._check"
        if failed_in_library(error):
            remedy = "that line is a library's, so override its method with one that uses torch.where or torch.cond"
        return f"its Python code depends on a tensor's values{failed_at(error)}; {remedy}"
    if fixed and _SPECIALISED in str(error):
        size, value, stack = fixed[0]
        return (
            f"its code holds only where {in_input_names(size)} is {value}{location(stack)}; "
            "leave that axis out of --dynamic, or change the model"
        )
    for name, layer in module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            return f"{failure(error)}; if TorchScript is the cause, give {name} as the nn.Module that it was made from"
    return f"{failure(error)}; change the model there, or the example inputs"


def _trace(source: EagerModel, ranges: Ranges, may_specialise: bool, assistant: Assistant) -> ExportedProgram:
    hint = Dim.AUTO if may_specialise else Dim.DYNAMIC
    dynamic: Any = ShapesCollection() if ranges else None
    for name, tensor in _tensors(source).items():
        # Export starts every range at 2, and would take one that also ends there for a fixed size.
        asked = {axis: (low, max(high, 3)) for (key, axis), (low, high) in ranges.items() if key == name}
        if asked:
            dynamic[tensor] = {axis: hint(min=max(low, 1), max=high) for axis, (low, high) in asked.items()}
    with (
        torch.no_grad(),
        full_stack_traces(),
        buffer_assignments_ignored(),
        fixed_sizes() as fixed,
        locating_guards(current_location) as guards_so_far,
        quiet_torch(),
    ):
        try:
            with assistant:
                return torch.export.export(
                    source.module, source.args, source.kwargs, dynamic_shapes=dynamic, strict=False
                )
        except Exception as error:
            cause = quantisation_route(source.module, error) or _why_not(source.module, error, fixed)
            kind = FixedAxisError if _SPECIALISED in str(error) else ExportError
            message = f"torch.export cannot capture the model: {cause}; -v shows torch's log"
            raise kind(message, guards_so_far()) from error


def _export_once(source: EagerModel, ranges: Ranges, may_specialise: bool) -> ExportedProgram:
    """Values are looked up only for a model that needs them, since `item()` is otherwise better left to the graph."""
    try:
        assistant = Assistant()
        return assistant.noted_on(_trace(source, ranges, may_specialise, assistant))
    except ExportError as error:
        if not isinstance(error.__cause__, _ASKS_FOR_VALUES):
            raise
    changing: set[object] = set()
    while True:
        known = KnownValues(source.module, changing)
        assistant = Assistant(known)
        program = _trace(source, ranges, may_specialise, assistant)
        # Only the whole trace shows that a weight which was read is written later on, and so is no constant.
        if not (written := known.read.intersection(map(storage_of, state_of(program)))):
            return assistant.noted_on(program)
        changing |= written


def _problem(state: PythonState, place: int, sources: Sequence[tuple[EagerModel, Ranges]]) -> str | None:
    program = state.programs[place]
    if site := data_assignment(program):
        return f"the model assigns to a tensor's .data at {site}, which torch.export drops; write to it with copy_"
    with checking_indices(program):
        names = frozen_state(state, *sources[place], [source for source, _ in sources])
    if names:
        return (
            f"the model keeps state in {listed(names)}, which a compiled model would freeze at its first value; "
            "keep it in a tensor of fixed shape that exists before the first call, or make it an input"
        )
    return overlapping_state_problem(program)


def export(
    sources: Sequence[tuple[EagerModel, Ranges]], *, may_specialise: bool = False
) -> list[tuple[ExportedProgram, str | None]]:
    """For modules that may share state: each one's program, and why it would differ from the module in later calls.

    The modules are left as they were. With `may_specialise`, a program may hold at only one length of a dynamic axis.
    """
    for source, _ in sources:
        _check_names(source.module)
    modules = [source.module for source, _ in sources]
    with exporting, recurrent_layers_whole(), batches_may_be_empty(), dynamic_rope_as_state(modules):
        state = export_with_state(
            [(source.module, partial(_export_once, source, ranges, may_specialise)) for source, ranges in sources]
        )
        return [(program, _problem(state, place, sources)) for place, program in enumerate(state.programs)]


def require_eager_takes(source: EagerModel) -> None:
    """After a failed export. If the examples are at fault, eager says so in real sizes, where tracing has symbols."""
    start = Snapshot(reachable_containers(source.module))
    try:
        call_repeatably(source.module, (source.args, source.kwargs))
    except NotImplementedError:  # An operator may have a kernel only for tracing.
        pass
    except Exception as error:
        shapes = listed([f"{name}={'x'.join(map(str, tensor.shape))}" for name, tensor in _tensors(source).items()])
        raise InputError(
            f"the model fails in eager PyTorch on the example inputs ({shapes}): {failure(error)}; "
            "give inputs that it takes, by the examples, --shape or --dynamic, or change the model there"
        ) from error
    finally:
        start.restore()
