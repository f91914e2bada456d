"""This module holds `check`, which names every gap of a model on every target.

It chooses the targets and asks the cache. Only if some target has no cached result does it import `check_model`, and
with that torch.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from opcarve.api.destinations import require_writable
from opcarve.capture.request import ModelRequest
from opcarve.common.cache import digest
from opcarve.common.paths import user_path
from opcarve.common.records.check import CheckResult, TargetResult
from opcarve.errors import InputError
from opcarve.operators.checking.result_cache import ResultCache, source_key
from opcarve.operators.checking.settings import DEFAULT_TIMEOUT, Settings
from opcarve.operators.checking.targets import DEFAULT_TARGETS, named_handlers, why_skipped

if TYPE_CHECKING:
    import torch

    from opcarve.capture.model import Captured, Entries, Model
    from opcarve.capture.sizes import Dynamic, Shapes


def _chosen_targets(targets: str | Iterable[str] | None) -> tuple[list[str], dict[str, TargetResult]]:
    """Return the targets' names, and a result for each default target that is skipped for want of its extra."""
    if targets and isinstance(targets, str):
        return [targets], {}
    if names := list(dict.fromkeys(targets or ())):
        return names, {}
    reasons = {name: why_skipped(name) for name in DEFAULT_TARGETS}
    skipped = {name: TargetResult(None, None, skipped=reason) for name, reason in reasons.items() if reason}
    return list(DEFAULT_TARGETS), skipped


def _check_fix_destination(fix: str | os.PathLike[str], quick: bool) -> None:
    if quick:
        raise InputError("--fix writes only rewrites that were tried, and --quick tries none; leave one of them out")
    path = user_path(fix)
    if path.suffix != ".pt2" or path.is_dir():
        raise InputError(f"--fix {fix} is not a .pt2 file; name one to write")
    require_writable(fix)


def _request_key(request: ModelRequest) -> str | None:
    """Return a key for the request if files alone determine its model and its inputs."""
    model_key = None if request.has_examples else source_key(request.model)
    return model_key and digest(model_key, repr(request.shapes), repr(request.dynamic), request.entry)


def _cached_results(result_cache: ResultCache, targets: Iterable[str]) -> tuple[int, dict[str, TargetResult]]:
    """Return the model's number of calls, which is stored with every result, and the results that the cache has."""
    calls, results = 0, {}
    for target in targets:
        if cached := result_cache.get(target):
            calls, results[target] = cached
    return calls, results


def _in_order(names: Iterable[str], results: Mapping[str, TargetResult]) -> dict[str, TargetResult]:
    return {name: results[name] for name in names}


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
    """Try a model with each target's real tool, and name every call that fails to convert, load, run or be right.

    `model`, `args`, `kwargs`, `shapes`, `dynamic` and `entry` name the model, as `help(opcarve)` describes. Neither
    the model nor its inputs are modified.

    `targets` are by default `onnx:20`, `onnxruntime`, `executorch` and `native`. A default target is skipped if its
    extra is not installed, but a named one raises `InputError`. With `quick`, no tool is run, and only registries and
    decompositions are consulted. `timeout` is the seconds that one attempt of one tool may take. `rtol` and `atol`
    replace the tolerances within which an output must match eager's. `cache=False` neither reads nor writes cached
    verdicts, and `verbose` passes on what the tools print.

    `fix` names a `.pt2` file in which to write the program with the rewrites that work. The result's `fixed` then
    lists them, with the gaps that remain.

    The result's `ok` is true if every target that was not skipped takes the model. A gap is not an exception.
    """
    settings = Settings(quick=quick, timeout=timeout, rtol=rtol, atol=atol, cache=cache, verbose=verbose)
    names, skipped = _chosen_targets(targets)
    handlers = named_handlers(name for name in names if name not in skipped)
    if fix is not None:
        _check_fix_destination(fix, quick)
    request = ModelRequest(model, args, kwargs, shapes, dynamic, entry)

    result_cache = ResultCache(_request_key(request) if cache else None, handlers, settings)
    # Rewrites are found only by trying the targets, so a cached result is of no use to `fix`.
    calls, cached = _cached_results(result_cache, handlers if fix is None else ())
    if pending := {name: handler for name, handler in handlers.items() if name not in cached}:
        from opcarve.api.check_model import check_model

        result = check_model(request, pending, settings, result_cache, fix)
    else:
        assert isinstance(model, str | os.PathLike)  # No other model has a key.
        result = CheckResult(ok=True, model=os.fspath(model), calls=calls, targets={})

    if result.fixed:
        remaining = _in_order(names, {**skipped, **result.fixed.targets})
        result = replace(result, fixed=replace(result.fixed, targets=remaining))
    return replace(
        result,
        ok=result.ok and all(target.ok for target in cached.values()),
        targets=_in_order(names, {**skipped, **cached, **result.targets}),
    )
