"""This module exports a module on its example inputs, with the dynamic axes that the user asked for."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from functools import partial
from io import StringIO
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from opcarve.capture.eager.failures import current_location
from opcarve.capture.eager.index_checks import checking_indices
from opcarve.capture.eager.model import EagerModel
from opcarve.capture.export.diagnosis import ExportError, export_error
from opcarve.capture.export.known_values import KnownValues
from opcarve.capture.export.tracing_mode import TracingMode
from opcarve.capture.graph.overlap import overlapping_state_problem
from opcarve.capture.graph.signature import state_of
from opcarve.capture.model import ExportNotes
from opcarve.capture.sizes import Ranges
from opcarve.capture.state.frozen import frozen_state
from opcarve.capture.state.rotary import dynamic_rope_as_state
from opcarve.capture.state.tracking import PythonState, data_assignment_site, trace_with_state
from opcarve.common.cpython import in_one_stack_chunk
from opcarve.common.torch_private.data_sizes import batches_may_be_empty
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

_NEEDS_TENSOR_VALUES = GuardOnDataDependentSymNode, DataDependentOutputException
_LEAST_UPPER_BOUND = 3
"""Export starts every range at 2, and would take one that also ends there for a fixed size."""


@dataclass(frozen=True, eq=False)
class ExportResult:
    """A result holds a module's program, and what exporting it revealed."""

    program: ExportedProgram
    problem: str | None
    """The reason why the program would differ from the module in later calls."""
    notes: ExportNotes


@dataclass(frozen=True, eq=False)
class _Trace:
    """A trace holds the program of one run of `torch.export`, and the findings of its `TracingMode`."""

    program: ExportedProgram
    obstacles: tuple[str, ...]
    weights_read: Mapping[object, str]


@contextmanager
def quiet_torch() -> Iterator[None]:
    """Hide the traceback and the partial graph that torch prints before it raises, unless the user asked for logs."""
    if log.isEnabledFor(logging.DEBUG):
        yield
        return
    disabled_before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(disabled_before)


def export(model: EagerModel, ranges: Ranges, *, may_specialise: bool = False) -> ExportResult:
    """Export a module, and leave it as it was.

    With `may_specialise`, the program may hold at only one length of a dynamic axis; otherwise that is an error.
    """
    return export_together([(model, ranges)], may_specialise=may_specialise)[0]


@in_one_stack_chunk
def export_together(requests: Sequence[tuple[EagerModel, Ranges]], *, may_specialise: bool) -> list[ExportResult]:
    """Export modules that may share state in Python objects, so that their programs share it too."""
    models = [model for model, _ in requests]
    modules = [model.module for model in models]
    for module in modules:
        _require_printable_names(module)
    tracers = [(model.module, partial(_trace, model, ranges, may_specialise)) for model, ranges in requests]
    results = []
    with exporting, recurrent_layers_whole(), batches_may_be_empty(), dynamic_rope_as_state(modules):
        traces, state = trace_with_state(tracers)
        for (model, ranges), trace in zip(requests, traces, strict=True):
            notes = ExportNotes(
                python_state=state.containers,
                carried_state=state.carried_names[trace.program],
                obstacles=trace.obstacles,
                weights_read=trace.weights_read,
            )
            problem = _state_problem(trace.program, state, model, ranges, models)
            results.append(ExportResult(trace.program, problem, notes))
    return results


def _require_printable_names(module: torch.nn.Module) -> None:
    """Refuse a weight's name that torch.fx would write into Python source unescaped, to fail with a SyntaxError."""
    for name, _ in (*module.named_parameters(), *module.named_buffers()):
        if re.search(r'["\\\n\r]', name):
            raise InputError(f"torch.fx cannot take a double quote, backslash or line break in {name!r}; rename it")


def _trace(model: EagerModel, ranges: Ranges, may_specialise: bool) -> _Trace:
    """Trace a module, with known values only if it needs them, since `item()` is otherwise better left to the graph."""
    try:
        return _trace_once(model, ranges, may_specialise, known_values=None)
    except ExportError as error:
        if not isinstance(error.__cause__, _NEEDS_TENSOR_VALUES):
            raise
    written_storages: set[object] = set()
    while True:
        known_values = KnownValues(model.module, written_storages)
        trace = _trace_once(model, ranges, may_specialise, known_values)
        # Only the whole trace shows that a weight which was read is written later on, and so is no constant.
        read_and_written = known_values.storages_read.intersection(map(storage_of, state_of(trace.program)))
        if not read_and_written:
            return trace
        written_storages |= read_and_written


def _dynamic_shapes(model: EagerModel, ranges: Ranges, may_specialise: bool) -> Any:
    """Return the ranges in the form that `torch.export` takes."""
    if not ranges:
        return None
    dimension = Dim.AUTO if may_specialise else Dim.DYNAMIC
    shapes: Any = ShapesCollection()
    for name, tensor in model.tensors().items():
        axes = {
            axis: dimension(min=max(low, 1), max=max(high, _LEAST_UPPER_BOUND))
            for (input_name, axis), (low, high) in ranges.items()
            if input_name == name
        }
        if axes:
            shapes[tensor] = axes
    return shapes


def _trace_once(model: EagerModel, ranges: Ranges, may_specialise: bool, known_values: KnownValues | None) -> _Trace:
    dynamic_shapes = _dynamic_shapes(model, ranges, may_specialise)
    mode = TracingMode(known_values)
    with (
        torch.no_grad(),
        full_stack_traces(),
        buffer_assignments_ignored(),
        fixed_sizes() as fixed,
        locating_guards(current_location) as guards_so_far,
        quiet_torch(),
    ):
        try:
            with mode:
                program = torch.export.export(
                    model.module, model.args, model.kwargs, dynamic_shapes=dynamic_shapes, strict=False
                )
        except Exception as error:
            raise export_error(model.module, error, fixed, guards_so_far()) from error
    return _Trace(program, tuple(mode.obstacles), mode.weights_read)


def _state_problem(
    program: ExportedProgram, state: PythonState, model: EagerModel, ranges: Ranges, all_models: Sequence[EagerModel]
) -> str | None:
    """Return why the program would differ from its module after the first call, or None."""
    if site := data_assignment_site(program):
        return f"the model assigns to a tensor's .data at {site}, which torch.export drops; write to it with copy_"
    with checking_indices(program):
        names = frozen_state(state, model, ranges, all_models)
    if names:
        return (
            f"the model keeps state in {listed(names)}, which a compiled model would freeze at its first value; "
            "keep it in a tensor of fixed shape that exists before the first call, or make it an input"
        )
    return overlapping_state_problem(program)
