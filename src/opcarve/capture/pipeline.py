"""The pipeline of capture resolves a request's model, fits its examples to the sizes, and exports every entry."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from opcarve.capture.eager.model import EagerModel
from opcarve.capture.export.diagnosis import ExportError, FixedAxisError, require_eager_accepts
from opcarve.capture.export.example_sizes import spread_ranges, with_sizes
from opcarve.capture.export.tracing import export, export_together
from opcarve.capture.graph.overlap import overlapping_state_problem
from opcarve.capture.graph.signature import state_of
from opcarve.capture.model import Captured, Entries, Model
from opcarve.capture.request import ModelRequest
from opcarve.capture.sizes import Dynamic, InputShapes, Ranges, Shapes, sizes_for_entry
from opcarve.capture.sources import huggingface
from opcarve.capture.sources.devices import on_cpu
from opcarve.capture.sources.program_examples import in_program_order, saved_examples
from opcarve.capture.sources.resolve import ResolvedModel, resolve_model
from opcarve.capture.sources.saved_buffers import share_written_buffers
from opcarve.common.records.manifest import UNNAMED_ENTRY, chosen_entry
from opcarve.common.torch_private.onnx_flag import in_onnx_export
from opcarve.common.torch_private.programs import storage_of
from opcarve.errors import InputError

log = logging.getLogger(__name__)


def capture(
    model: Model | Captured,
    args: Sequence[Any] | torch.Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    shapes: Shapes = None,
    dynamic: Dynamic = None,
    entry: str | None = None,
) -> Captured:
    """Capture one graph. This is `capture_graph` for a caller that has a model in hand, and no request."""
    return capture_graph(ModelRequest(model, args, kwargs, shapes, dynamic, entry))


def capture_graph(request: ModelRequest) -> Captured:
    """Capture a model's only graph, or the entry that the request names. A captured graph is returned as it is."""
    if isinstance(request.model, Captured):
        return request.model
    captured = _capture_entry(_resolve(request), request, request.entry, may_specialise=False)
    if captured.problem:
        raise InputError(captured.problem)
    return captured


def capture_entries(
    request: ModelRequest,
    *,
    check_names: Callable[[Collection[str]], None] = lambda _: None,
    to_run: bool = True,
    may_specialise: bool = False,
) -> Entries:
    """Capture all entries of a model. If the request names one, capture that as a model on its own.

    `check_names` may refuse the entries' names before the slow export. A model whose programs would give wrong results
    is refused if they are `to_run`, and gets a warning otherwise. With `may_specialise`, a program may hold at only one
    length of a dynamic axis; that suits the native compiler, which exports again for the others.
    """
    if isinstance(request.model, Entries):
        return request.model
    if isinstance(request.model, Captured):
        return Entries(request.model.label, {UNNAMED_ENTRY: request.model})
    model = _resolve(request)
    if request.entry is not None or not model.entries:
        captured = _capture_entry(model, request, request.entry, may_specialise=may_specialise)
        entries = Entries(captured.label, {UNNAMED_ENTRY: captured})
    else:
        check_names(model.entries)
        entries = Entries(model.label, _capture_all(model, request, may_specialise=may_specialise))
    _report_problems(entries, to_run=to_run)
    return entries


def export_with_shared_state(entries: dict[str, Captured]) -> dict[str, Captured]:
    """Export the entries again, together, if any keeps state in Python objects, since another may read that."""
    _require_unwritten_constants(entries.values())
    models = {
        name: (EagerModel(entry.module, entry.args, entry.kwargs), entry.ranges)
        for name, entry in entries.items()
        if entry.module is not None
    }
    if len(models) < 2 or not any(entry.notes.python_state for entry in entries.values()):
        return entries
    results = export_together(list(models.values()), may_specialise=True)
    exported = {
        name: replace(entries[name], program=result.program, problem=result.problem, notes=result.notes)
        for name, result in zip(models, results, strict=True)
    }
    _require_unwritten_constants(exported.values())
    return entries | exported


def as_onnx_exports(captured: Captured) -> Captured:
    """Return the model as the ONNX exporter captures it: `captured` itself, unless its code asks who is exporting."""
    if captured.module is None:
        return captured
    with in_onnx_export():
        result = export(EagerModel(captured.module, captured.args, captured.kwargs), captured.ranges)
    if result.problem:
        raise InputError(result.problem)
    if _graph_text(result.program) == _graph_text(captured.program):
        return captured
    return replace(captured, program=result.program, notes=result.notes)


def _graph_text(program: ExportedProgram) -> str:
    text: str = program.graph_module.print_readable(print_output=False)
    return text


def _resolve(request: ModelRequest) -> ResolvedModel:
    # Both options are parsed first, so that a typing error is refused before the slow load.
    shapes, _ = request.input_shapes, request.ranges
    return resolve_model(request.model, shapes, mapped=request.mapped, check_size=request.check_size)


def _capture_all(model: ResolvedModel, request: ModelRequest, *, may_specialise: bool) -> dict[str, Captured]:
    names = model.entries
    if len(names) > 1 and request.has_examples:
        raise InputError(f"{model.label} has several entries, each with its own example inputs; give none beside it")
    for name in names:  # A misspelt option is refused before any entry is exported.
        sizes_for_entry(name, names, request.input_shapes, request.ranges, bare=len(names) == 1)
    entries = {}
    for name in names:
        try:
            entries[name] = _capture_entry(model, request, name, may_specialise=may_specialise)
        except InputError as error:
            raise type(error)(f"in the entry {name}, {error}") from error
    if model.is_saved:
        share_written_buffers({name: entry.program for name, entry in entries.items()}, model.label)
    return export_with_shared_state(entries)


def _capture_entry(model: ResolvedModel, request: ModelRequest, entry: str | None, *, may_specialise: bool) -> Captured:
    """Capture one graph of a model. `entry` names it if there are several."""
    entry = chosen_entry(model.label, model.entries, entry)
    graph = model.graphs[entry] if isinstance(model.graphs, dict) else model.graphs
    label = f"{model.label} ({entry})" if len(model.entries) > 1 else model.label
    shapes, ranges = request.input_shapes, request.ranges
    if model.entries:
        shapes, ranges = sizes_for_entry(entry, model.entries, shapes, ranges, bare=True)
    if model.needs_examples and not request.has_examples:
        raise InputError("a module needs example inputs; give them as a tuple after the module")

    if isinstance(graph, ExportedProgram):
        if shapes or ranges:
            raise InputError(f"{label} is already exported, so --shape and --dynamic cannot apply; export it again")
        return _capture_program(label, graph, request)
    if request.has_examples:
        graph = EagerModel(graph.module, *_examples_on_cpu(request))
    return _capture_module(label, graph, shapes, ranges, may_specialise=may_specialise)


def _examples_on_cpu(request: ModelRequest) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args, kwargs = on_cpu((request.args, request.kwargs))
    positional = (args,) if isinstance(args, torch.Tensor) else tuple(args or ())
    return positional, dict(kwargs or {})


def _capture_program(label: str, program: ExportedProgram, request: ModelRequest) -> Captured:
    if request.has_examples:
        args, kwargs = in_program_order(program, *_examples_on_cpu(request))
    else:
        args, kwargs = saved_examples(program)
    return Captured(label, program, args, kwargs, problem=overlapping_state_problem(program))


def _capture_module(
    label: str, model: EagerModel, shapes: InputShapes, ranges: Ranges, *, may_specialise: bool
) -> Captured:
    if isinstance(model.module, torch.jit.ScriptModule):
        raise ExportError(
            f"{label} is a TorchScript module, which torch.export cannot trace; "
            "give the nn.Module that torch.jit.script or torch.jit.trace was called on"
        )
    ranges = spread_ranges(model, ranges)
    model = with_sizes(model, shapes, ranges)
    log.info("exporting")
    fixed_axis_error = None
    try:
        result = export(model, ranges)
    except FixedAxisError as error:
        if not may_specialise:
            raise
        fixed_axis_error = str(error)
        result = export(model, ranges, may_specialise=True)
    except ExportError:
        require_eager_accepts(model)
        raise
    return Captured(
        label,
        result.program,
        model.args,
        model.kwargs,
        module=model.module,
        defaults=model.defaults,
        ranges=ranges,
        linked=model.linked,
        problem=result.problem or huggingface.untrained_weights_problem(result.program, model.untrained),
        fixed_axis_error=fixed_axis_error,
        notes=result.notes,
    )


def _require_unwritten_constants(entries: Collection[Captured]) -> None:
    """Refuse programs that share a weight which one of them branches on and another writes to."""
    written = {storage_of(weight) for entry in entries for weight in state_of(entry.program)}
    for entry in entries:
        for storage, location in entry.notes.weights_read.items():
            if storage in written:
                raise InputError(
                    f"the model's Python code reads a tensor's values{location}, and another of its "
                    "entries or paths writes to that tensor; use torch.where or torch.cond there"
                )


def _report_problems(entries: Entries, *, to_run: bool) -> None:
    for name, entry in entries.captured.items():
        if entry.problem:
            problem = entry.problem if name == UNNAMED_ENTRY else f"in the entry {name}, {entry.problem}"
            if to_run:
                raise InputError(problem)
            log.warning("%s", problem)
