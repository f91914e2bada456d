"""Checks a model that `torch.export` cannot capture, on the targets whose tools trace the module themselves."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch

from opcarve.capture.eager.failures import failure
from opcarve.capture.eager.model import EagerModel
from opcarve.capture.eager.runs import clone_tensors
from opcarve.capture.export.example_sizes import spread_ranges, with_sizes
from opcarve.capture.model import Captured, Entries
from opcarve.capture.request import ModelRequest
from opcarve.capture.sizes import Ranges, sizes_for_entry
from opcarve.capture.sources.devices import on_cpu
from opcarve.capture.sources.resolve import ResolvedModel, resolve_model
from opcarve.common.records.check import WHOLE_MODEL, TargetResult, merge_entry_results
from opcarve.common.records.manifest import chosen_entry
from opcarve.common.records.verdicts import Gap
from opcarve.common.worker import ForkedWorker, WorkerError
from opcarve.errors import InputError
from opcarve.operators.checking.settings import Settings
from opcarve.operators.plan import Handler
from opcarve.operators.probe import ExportsAgain, Findings, TracesModule, calls_export
from opcarve.operators.vendors.reasons import tidy


def _sized_model(
    resolved: ResolvedModel, request: ModelRequest, entry: str, is_only_entry: bool
) -> tuple[EagerModel, Ranges]:
    """Return the module, the examples and the ranges that `torch.export` was given for one entry."""
    model = resolved.graphs[entry] if isinstance(resolved.graphs, dict) else resolved.graphs
    if not isinstance(model, EagerModel):
        raise InputError(
            f"torch.export cannot capture every entry of {resolved.label}; check them one by one with --entry"
        )
    shapes, ranges = request.input_shapes, request.ranges
    if resolved.entries:
        shapes, ranges = sizes_for_entry(entry, resolved.entries, shapes, ranges, bare=is_only_entry)
    if request.has_examples:
        args = (request.args,) if isinstance(request.args, torch.Tensor) else tuple(request.args or ())
        model = EagerModel(model.module, on_cpu(args), on_cpu(dict(request.kwargs or {})))
    ranges = spread_ranges(model, ranges)
    if shapes or ranges:
        model = with_sizes(model, shapes, ranges)
    return model, ranges


class _TracingService:
    """The service runs in a worker, since running the module may change it."""

    def __init__(self, model: EagerModel, ranges: Ranges, handler: TracesModule, folder: Path) -> None:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        self._model = model
        self._ranges = ranges
        self._handler = handler
        self._folder = folder

    def find_gaps(self, quick: bool) -> Findings:
        """Return the handler's findings, provided that eager runs the module."""
        model = self._model
        args, kwargs = clone_tensors((model.args, model.kwargs))
        try:
            with torch.no_grad():
                model.module(*args, **kwargs)
        except Exception as error:
            raise InputError(
                f"the model fails in eager PyTorch: {failure(error)}; give inputs that it accepts"
            ) from error
        return self._handler.judge_module(model, self._ranges, self._folder, quick=quick)


def _check_entry(
    model: EagerModel, ranges: Ranges, handler: TracesModule, settings: Settings, cause: str
) -> TargetResult:
    with (
        tempfile.TemporaryDirectory(prefix="opcarve-check-") as folder,
        ForkedWorker(
            lambda _: _TracingService(model, ranges, handler, Path(folder)), verbose=settings.verbose
        ) as worker,
    ):
        try:
            findings: Findings = worker.call("find_gaps", settings.quick, timeout=settings.timeout)
        except WorkerError as error:
            return TargetResult(None, None, (Gap(WHOLE_MODEL, "convert", tidy(str(error)), "declared", ()),))
    remark = Gap(WHOLE_MODEL, "convert", f"no call was tried alone, since {cause}", findings.evidence, ())
    return TargetResult(not findings.gaps, findings.evidence, findings.gaps, (*findings.remarks, remark))


def check_modules(
    request: ModelRequest, *, handlers: Mapping[str, Handler], settings: Settings, cause: str
) -> tuple[str, dict[str, TargetResult]]:
    """Return the model's label, and each target's result over its entries. `cause` is why `torch.export` failed."""
    assert not isinstance(request.model, Captured | Entries)
    resolved = resolve_model(request.model, request.input_shapes)
    if resolved.entries and request.entry is None:
        names = list(resolved.entries)
    else:
        names = [chosen_entry(resolved.label, resolved.entries, request.entry)]
    is_only_entry = len(names) == 1
    models = {name: _sized_model(resolved, request, name, is_only_entry) for name in names}
    results = {}
    for target, handler in handlers.items():
        if isinstance(handler, TracesModule):
            by_entry = {name: _check_entry(*models[name], handler, settings, cause) for name in names}
            results[target] = by_entry[names[0]] if is_only_entry else merge_entry_results(by_entry)
        else:
            # A target that needs no export of its own, such as a device, may well take the model.
            ok = False if calls_export(handler) or isinstance(handler, ExportsAgain) else None
            results[target] = TargetResult(ok, None, (Gap(WHOLE_MODEL, "convert", cause, "converted", ()),))
    return resolved.label, results
