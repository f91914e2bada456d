"""Checking a model that `torch.export` cannot capture, for the targets whose tools trace the module themselves."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from opcarve.capture.eager.failures import failure
from opcarve.capture.eager.model import EagerModel
from opcarve.capture.eager.runs import clone_tensors
from opcarve.capture.export.example_sizes import spread_ranges, with_sizes
from opcarve.capture.model import Model
from opcarve.capture.sizes import Dynamic, Ranges, Shapes, parse_dynamic, parse_shapes, sizes_for_entry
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


def _sized_source(
    found: ResolvedModel,
    args: Sequence[Any] | torch.Tensor | None,
    kwargs: Mapping[str, Any] | None,
    sizes: Mapping[str, tuple[int, ...]],
    ranges: Ranges,
    entry: str,
    bare: bool,
) -> tuple[EagerModel, Ranges]:
    """The module and the examples that `torch.export` was given."""
    source = found.graphs[entry] if isinstance(found.graphs, dict) else found.graphs
    if not isinstance(source, EagerModel):
        raise InputError(
            f"torch.export cannot capture every entry of {found.label}; check them one by one with --entry"
        )
    if found.entries:
        sizes, ranges = sizes_for_entry(entry, found.entries, sizes, ranges, bare=bare)
    if args is not None or kwargs is not None:
        positional = (args,) if isinstance(args, torch.Tensor) else tuple(args or ())
        source = EagerModel(source.module, on_cpu(positional), on_cpu(dict(kwargs or {})))
    ranges = spread_ranges(source, ranges)
    return (with_sizes(source, sizes, ranges) if sizes or ranges else source), ranges


class _Tracer:
    """The worker's side, which runs the module and may change it."""

    def __init__(self, source: EagerModel, ranges: Ranges, handler: TracesModule, folder: Path) -> None:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        self._source, self._ranges, self._handler, self._folder = source, ranges, handler, folder

    def judge(self, quick: bool) -> Findings:
        source = self._source
        args, kwargs = clone_tensors((source.args, source.kwargs))
        try:
            with torch.no_grad():
                source.module(*args, **kwargs)
        except Exception as error:
            raise InputError(
                f"the model fails in eager PyTorch: {failure(error)}; give inputs that it accepts"
            ) from error
        return self._handler.judge_module(source, self._ranges, self._folder, quick=quick)


def _without_a_program(
    source: EagerModel, ranges: Ranges, handler: TracesModule, settings: Settings, cause: str
) -> TargetResult:
    with (
        tempfile.TemporaryDirectory(prefix="opcarve-check-") as folder,
        ForkedWorker(lambda _: _Tracer(source, ranges, handler, Path(folder)), verbose=settings.verbose) as worker,
    ):
        try:
            found: Findings = worker.call("judge", settings.quick, timeout=settings.timeout)
        except WorkerError as error:
            return TargetResult(None, None, (Gap(WHOLE_MODEL, "convert", tidy(str(error)), "declared", ()),))
    note = Gap(WHOLE_MODEL, "convert", f"no call was tried alone, since {cause}", found.evidence, ())
    return TargetResult(not found.gaps, found.evidence, found.gaps, (*found.remarks, note))


def check_modules(
    model: Model,
    args: Sequence[Any] | torch.Tensor | None,
    kwargs: Mapping[str, Any] | None,
    shapes: Shapes,
    dynamic: Dynamic,
    entry: str | None,
    *,
    handlers: Mapping[str, Handler],
    settings: Settings,
    cause: str,
) -> tuple[str, dict[str, TargetResult]]:
    """The model's label, and each target's result over its entries. `cause` is why `torch.export` failed."""
    sizes, ranges = parse_shapes(shapes), parse_dynamic(dynamic)
    found = resolve_model(model, sizes)
    names = found.entries if found.entries and entry is None else [chosen_entry(found.label, found.entries, entry)]
    sources = {name: _sized_source(found, args, kwargs, sizes, ranges, name, len(names) == 1) for name in names}
    results = {}
    for target, handler in handlers.items():
        if not isinstance(handler, TracesModule):
            # A target that needs no export of its own, such as a device, may well take the model.
            ok = False if calls_export(handler) or isinstance(handler, ExportsAgain) else None
            results[target] = TargetResult(ok, None, (Gap(WHOLE_MODEL, "convert", cause, "converted", ()),))
            continue
        by_entry = {name: _without_a_program(*sources[name], handler, settings, cause) for name in names}
        results[target] = merge_entry_results(by_entry) if len(names) > 1 else by_entry[names[0]]
    return found.label, results
