"""This module is the half of `check` that captures the model and tries the targets, and so needs torch."""

import os
from collections.abc import Mapping

from opcarve.capture.export.diagnosis import ExportError
from opcarve.capture.export.size_one import require_whole_ranges
from opcarve.capture.model import Captured, Entries
from opcarve.capture.pipeline import as_onnx_exports, capture, capture_entries
from opcarve.capture.request import ModelRequest
from opcarve.common.records.check import AppliedRewrite, CheckResult, FixResult, TargetResult, merge_entry_results
from opcarve.common.torch_private.onnx_flag import in_onnx_export
from opcarve.errors import InputError
from opcarve.operators.checking import runtime_files, unexported
from opcarve.operators.checking.attempts import attempts_on
from opcarve.operators.checking.fixes import with_fixes, write_fixed
from opcarve.operators.checking.gaps import find_gaps
from opcarve.operators.checking.result_cache import ResultCache
from opcarve.operators.checking.settings import Settings
from opcarve.operators.checking.targets import with_alternatives
from opcarve.operators.plan import Handler
from opcarve.operators.probe import ExportsAgain, TracesModule, sets_onnx_flag

_Handlers = Mapping[str, Handler]
_Results = dict[str, TargetResult]


def _all_ok(results: _Results) -> bool:
    return all(result.ok for result in results.values())


def _check_result(label: str, calls: int, results: _Results, fixed: FixResult | None = None) -> CheckResult:
    return CheckResult(_all_ok(results), label, calls, results, fixed)


def _try_targets(
    captured: Captured,
    handlers: _Handlers,
    settings: Settings,
    result_cache: ResultCache | None = None,
    fix: str | os.PathLike[str] | None = None,
) -> tuple[_Results, tuple[AppliedRewrite, ...]]:
    """Return each target's result for one graph, and the rewrites that were written to `fix`, if that is given."""
    gaps, results = {}, {}
    with attempts_on(captured, with_alternatives(handlers), settings) as attempts:
        for name in handlers:
            gaps[name] = find_gaps(attempts, name)
            results[name] = with_fixes(attempts, name, gaps[name])
            if result_cache and gaps[name].settled and not attempts.has_custom_operators:
                result_cache.put(name, len(captured.calls), results[name])
        rewrites = () if fix is None else write_fixed(attempts, gaps, fix)
    return results, rewrites


def _check_graph(
    captured: Captured,
    handlers: _Handlers,
    settings: Settings,
    result_cache: ResultCache | None,
    *,
    is_onnx_capture: bool,
) -> _Results:
    """Return each target's result for one graph.

    A model's code may ask whether the ONNX exporter is running, and take another branch if so. Unless the graph was
    captured that way, the ONNX targets get a second one that is.
    """
    onnx_handlers = {name: handler for name, handler in handlers.items() if sets_onnx_flag(handler)}
    onnx_graph = as_onnx_exports(captured) if onnx_handlers and not is_onnx_capture else captured
    if onnx_graph is captured:
        results, _ = _try_targets(captured, handlers, settings, result_cache)
        return results
    other_handlers = {name: handler for name, handler in handlers.items() if name not in onnx_handlers}
    onnx_results, _ = _try_targets(onnx_graph, onnx_handlers, settings, result_cache)
    other_results, _ = _try_targets(captured, other_handlers, settings, result_cache)
    return onnx_results | other_results


def _check_entries(
    entries: Entries, handlers: _Handlers, settings: Settings, result_cache: ResultCache, *, is_onnx_capture: bool
) -> CheckResult:
    """Check every graph of a model. Only the result of a model with a single graph is cached."""
    if len(entries.captured) == 1:
        (captured,) = entries.captured.values()
        results = _check_graph(captured, handlers, settings, result_cache, is_onnx_capture=is_onnx_capture)
        return _check_result(captured.label, len(captured.calls), results)
    by_entry = {
        name: _check_graph(captured, handlers, settings, None, is_onnx_capture=is_onnx_capture)
        for name, captured in entries.captured.items()
    }
    merged = {
        target: merge_entry_results({name: results[target] for name, results in by_entry.items()})
        for target in handlers
    }
    return _check_result(entries.label, len(entries.calls), merged)


def _check_and_fix(
    captured: Captured, handlers: _Handlers, settings: Settings, result_cache: ResultCache, fix: str | os.PathLike[str]
) -> CheckResult:
    """Check a graph, write it with the rewrites that work, and check that file. Every target gets the same graph."""
    results, rewrites = _try_targets(captured, handlers, settings, result_cache, fix)
    remaining = results
    if rewrites:
        remaining, _ = _try_targets(capture(fix), handlers, settings)
    fixed = FixResult(_all_ok(remaining), os.fspath(fix), rewrites, remaining)
    return _check_result(captured.label, len(captured.calls), results, fixed)


def _check_runtime_file(request: ModelRequest, handlers: _Handlers, is_fixing: bool) -> CheckResult:
    """Check a model that is already in a runtime's own format against operator lists."""
    assert isinstance(request.model, str | os.PathLike)
    path = os.fspath(request.model)
    if is_fixing or request.entry is not None:
        raise InputError(f"--fix and --entry do not apply to {path}; leave them out, or give the PyTorch model")
    operator_count, results = runtime_files.check_file(request, handlers)
    return _check_result(path, operator_count, results)


def _capture(request: ModelRequest, *, for_onnx: bool, may_specialise: bool) -> Entries:
    with in_onnx_export(for_onnx):
        entries = capture_entries(request, may_specialise=may_specialise)
        if not may_specialise:
            for captured in entries.captured.values():
                require_whole_ranges(captured)
    return entries


def check_model(
    request: ModelRequest,
    handlers: _Handlers,
    settings: Settings,
    result_cache: ResultCache,
    fix: str | os.PathLike[str] | None,
) -> CheckResult:
    """Try a model on these targets, and put in the cache those results that a repeat would give too."""
    if runtime_files.applies(request.model, handlers):
        return _check_runtime_file(request, handlers, is_fixing=fix is not None)

    for_onnx = all(map(sets_onnx_flag, handlers.values()))
    # Export may specialise a dynamic axis only if every target can export again for the other sizes.
    may_specialise = fix is None and all(isinstance(handler, ExportsAgain) for handler in handlers.values())
    try:
        entries = _capture(request, for_onnx=for_onnx, may_specialise=may_specialise)
    except ExportError as error:
        # A target that traces a module by itself can still be tried.
        if fix is not None or not any(isinstance(handler, TracesModule) for handler in handlers.values()):
            raise
        label, results = unexported.check_modules(request, handlers=handlers, settings=settings, cause=str(error))
        return _check_result(label, calls=0, results=results)

    if fix is not None:
        return _check_and_fix(entries.only("--fix"), handlers, settings, result_cache, fix)
    was_captured_here = not isinstance(request.model, Captured | Entries)
    return _check_entries(entries, handlers, settings, result_cache, is_onnx_capture=for_onnx and was_captured_here)
