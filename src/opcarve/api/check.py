"""`opcarve.check`: every gap of a model on every target."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opcarve.common.cache import digest
from opcarve.common.records.check import AppliedRewrite, CheckResult, FixResult, TargetResult, merge_entry_results
from opcarve.errors import InputError
from opcarve.operators.checking.result_cache import ResultCache, source_key
from opcarve.operators.checking.settings import DEFAULT_TIMEOUT, Settings
from opcarve.operators.checking.targets import DEFAULT_TARGETS, named_handlers, why_skipped, with_alternatives
from opcarve.operators.plan import Handler

if TYPE_CHECKING:
    import torch

    from opcarve.capture.model import Captured, Entries, Model
    from opcarve.capture.sizes import Dynamic, Shapes


def check(
    model: Model | Captured | Entries,
    args: Sequence[Any] | torch.Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    targets: str | Iterable[str] | None = None,
    shapes: Shapes = None,
    dynamic: Dynamic = None,
    entry: str | None = None,
    quick: bool = False,
    fix: str | os.PathLike[str] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    rtol: float | None = None,
    atol: float | None = None,
    cache: bool = True,
    verbose: bool = False,
) -> CheckResult:
    """Try the model with each target's real tool, and name every call that fails.

    `quick` consults registries and decompositions only. `fix` names a `.pt2` file to write with the rewrites that
    work. `timeout` is the seconds that one attempt of one tool may take. The model and its inputs are not modified.
    """
    settings = Settings(quick=quick, timeout=timeout, rtol=rtol, atol=atol, cache=cache, verbose=verbose)
    names = list(dict.fromkeys([targets] if isinstance(targets, str) and targets else targets or ()))
    skipped = {} if names else {name: why for name in DEFAULT_TARGETS if (why := why_skipped(name))}
    names = names or list(DEFAULT_TARGETS)
    handlers = named_handlers(name for name in names if name not in skipped)
    if fix is not None:
        _require_destination(Path(fix), quick)
    shapes, dynamic = _repeatable(shapes), _repeatable(dynamic)

    def in_order(results: Mapping[str, TargetResult]) -> dict[str, TargetResult]:
        return {name: results.get(name) or TargetResult(None, None, skipped=skipped[name]) for name in names}

    source = source_key(model) if cache and args is None and kwargs is None else None
    stored = ResultCache(source and digest(source, repr(shapes), repr(dynamic), entry), handlers, settings)
    cached = {name: found for name in handlers if fix is None and (found := stored.get(name))}
    results = {name: result for name, (_, result) in cached.items()}
    if len(cached) == len(handlers):
        calls = next(iter(cached.values()))[0]
        return CheckResult(_all_ok(results), os.fspath(model), calls, in_order(results))  # type: ignore[arg-type]

    from opcarve.capture.export.diagnosis import ExportError
    from opcarve.capture.export.size_one import require_whole_ranges
    from opcarve.capture.model import Captured, Entries
    from opcarve.capture.pipeline import as_onnx_exports, capture, capture_entries
    from opcarve.capture.request import ModelRequest
    from opcarve.common.torch_private.onnx_flag import in_onnx_export
    from opcarve.operators.checking import runtime_files, unexported
    from opcarve.operators.probe import ExportsAgain, TracesModule, sets_onnx_flag

    request = ModelRequest(model, args, kwargs, shapes, dynamic, entry)
    if runtime_files.applies(model, handlers):
        if fix is not None or entry is not None:
            raise InputError(f"--fix and --entry do not apply to {model}; leave them out, or give the PyTorch model")
        label = os.fspath(model)  # type: ignore[arg-type]
        operators, results = runtime_files.check_file(request, handlers)
        return CheckResult(_all_ok(results), label, operators, in_order(results))

    pending = {name: handler for name, handler in handlers.items() if name not in cached}
    again = fix is None and all(isinstance(handler, ExportsAgain) for handler in pending.values())
    for_onnx = all(map(sets_onnx_flag, pending.values()))
    try:
        with in_onnx_export(for_onnx):
            entries = capture_entries(request, may_specialise=again)
            for one in () if again else entries.captured.values():
                require_whole_ranges(one)
    except ExportError as error:
        if fix is not None or not any(isinstance(handler, TracesModule) for handler in pending.values()):
            raise
        label, traced = unexported.check_modules(request, handlers=pending, settings=settings, cause=str(error))
        return CheckResult(_all_ok(results | traced), label, 0, in_order(results | traced))
    # What `--fix` writes is one program, which every target then gets as it is.
    is_final = fix is not None or (for_onnx and not isinstance(model, Captured | Entries))

    def try_all(one: Captured, stored: ResultCache | None) -> dict[str, TargetResult]:
        theirs = {} if is_final else {name: each for name, each in pending.items() if sets_onnx_flag(each)}
        branch = as_onnx_exports(one) if theirs else one
        if branch is one:
            return _try_targets(one, pending, settings, stored, None)[0]
        others = {name: each for name, each in pending.items() if name not in theirs}
        return (
            _try_targets(branch, theirs, settings, stored, None)[0]
            | _try_targets(one, others, settings, stored, None)[0]
        )

    if fix is None and len(entries.captured) > 1:
        each = {name: try_all(one, None) for name, one in entries.captured.items()}
        results |= {target: merge_entry_results({name: each[name][target] for name in each}) for target in pending}
        return CheckResult(_all_ok(results), entries.label, len(entries.calls), in_order(results))
    captured = entries.only("--fix")
    tried, rewrites = (
        (try_all(captured, stored), ()) if fix is None else _try_targets(captured, pending, settings, stored, fix)
    )
    results |= tried
    fixed = None
    if fix is not None:
        remaining = _try_targets(capture(fix), handlers, settings, None, None)[0] if rewrites else results
        fixed = FixResult(_all_ok(remaining), os.fspath(fix), rewrites, in_order(remaining))
    return CheckResult(_all_ok(results), captured.label, len(captured.calls), in_order(results), fixed)


def _repeatable(given: Any) -> Any:
    return given if given is None or isinstance(given, str | Mapping) else list(given)


def _all_ok(results: Mapping[str, TargetResult]) -> bool:
    return all(result.ok for result in results.values())


def _require_destination(path: Path, quick: bool) -> None:
    """Refuse now what would otherwise fail after minutes of checking."""
    if quick:
        raise InputError("--fix writes only rewrites that were tried, and --quick tries none; leave one of them out")
    if path.suffix != ".pt2" or path.is_dir():
        raise InputError(f"--fix {path} is not a .pt2 file; name one to write")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"cannot write {path}: {folder} is not a writable folder; choose another place")


def _try_targets(
    model: Captured,
    handlers: Mapping[str, Handler],
    settings: Settings,
    stored: ResultCache | None,
    fix: str | os.PathLike[str] | None,
) -> tuple[dict[str, TargetResult], tuple[AppliedRewrite, ...]]:
    from opcarve.operators.checking.attempts import attempts_on
    from opcarve.operators.checking.fixes import with_fixes, write_fixed
    from opcarve.operators.checking.gaps import find_gaps

    found, results = {}, {}
    with attempts_on(model, with_alternatives(handlers), settings) as attempts:
        for name in handlers:
            found[name] = find_gaps(attempts, name)
            results[name] = with_fixes(attempts, name, found[name])
            if stored and found[name].settled and not attempts.has_custom_operators:
                stored.put(name, len(model.calls), results[name])
        return results, () if fix is None else write_fixed(attempts, found, fix)
