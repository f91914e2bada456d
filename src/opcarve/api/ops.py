"""This module holds `ops`, which lists a model's operators, or the support table of all operators.

A `.pt2` file and a cached table are read without torch, so whatever needs it is imported where it is used.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from opcarve.capture.request import ModelRequest
from opcarve.capture.sources.saved_graph import SavedCall, saved_calls
from opcarve.common.paths import user_path
from opcarve.common.records.ops import ModelOperators, OperatorUse, SupportRow, SupportTable
from opcarve.common.records.verdicts import Verdict
from opcarve.errors import InputError, cause_of
from opcarve.operators.catalog.filters import name_matches
from opcarve.operators.checking.table_cache import TableCache
from opcarve.operators.checking.targets import named_handlers, tool_versions

if TYPE_CHECKING:
    import torch

    from opcarve.capture.model import Captured, Entries, Model
    from opcarve.capture.sizes import Dynamic, Shapes
    from opcarve.operators.plan import Handler

log = logging.getLogger(__name__)


def _saved_program_path(request: ModelRequest) -> str | None:
    """Return the path of the `.pt2` file that the request asks for just as it was saved, if it does."""
    if request.has_examples or request.shapes or request.dynamic or request.entry:
        return None
    if not isinstance(request.model, str | os.PathLike):
        return None
    name = os.fspath(request.model)
    if name == "demo" or name.endswith(".py"):
        return None
    path = user_path(name)
    # Path.is_file and Path.is_dir raise on a name that is too long.
    is_file, is_folder = os.path.isfile(path), os.path.isdir(path)  # noqa: PTH112, PTH113
    return name if is_file or (name.endswith(".pt2") and not is_folder) else None


def _graph_calls(captured: Captured, core: bool) -> list[SavedCall]:
    from opcarve.capture.export.tracing import quiet_torch
    from opcarve.capture.graph.calls import calls_of, dtypes_of, inner_op

    calls = captured.calls
    if core:
        log.info("decomposing to core ATen")
        try:
            with quiet_torch():
                calls = calls_of(captured.program.run_decompositions())
        except Exception as error:
            remedy = "`opcarve check -t core-aten` names the calls"
            raise InputError(f"torch cannot decompose {captured.label}: {cause_of(error)}; {remedy}") from error
    return [SavedCall(inner_op(call), tuple(dtypes_of(call)), call.site) for call in calls]


def _model_calls(request: ModelRequest, core: bool) -> tuple[str, Sequence[SavedCall]]:
    """Return the model's label, and the calls of all its entries."""
    if not core and (path := _saved_program_path(request)):
        return path, saved_calls(user_path(path))

    from opcarve.capture.pipeline import capture_entries

    entries = capture_entries(request, to_run=False)
    return entries.label, [call for captured in entries.captured.values() for call in _graph_calls(captured, core)]


def _count_uses(calls: Iterable[SavedCall]) -> list[OperatorUse]:
    """Group the calls by operator, with the most frequent first."""
    calls_by_op: dict[str, list[SavedCall]] = {}
    for call in calls:
        calls_by_op.setdefault(call.op, []).append(call)
    uses = [
        OperatorUse(
            op=op,
            count=len(group),
            dtypes=tuple(sorted({dtype for call in group for dtype in call.dtypes})),
            sites=tuple(dict.fromkeys(call.site for call in group)),
        )
        for op, group in calls_by_op.items()
    ]
    return sorted(uses, key=lambda use: (-use.count, use.op))


def _with_support(uses: Sequence[OperatorUse], handlers: Mapping[str, Handler], verbose: bool) -> list[OperatorUse]:
    """Add each target's verdict to the uses. An operator that only does bookkeeping is supported everywhere."""
    from opcarve.operators.catalog.declared import is_bookkeeping
    from opcarve.operators.catalog.support_table import support_of

    log.info("reading the targets' registries")
    computing_ops = [use.op for use in uses if not is_bookkeeping(use.op)]
    support = dict(zip(computing_ops, support_of(computing_ops, handlers, verbose), strict=True))
    return [replace(use, support=support.get(use.op) or dict.fromkeys(handlers, Verdict("supported"))) for use in uses]


def _support_rows(patterns: list[str], handlers: Mapping[str, Handler], verbose: bool) -> list[SupportRow]:
    table_cache = TableCache(patterns, handlers)
    rows = table_cache.get()
    if rows is None:
        from opcarve.operators.catalog.support_table import table

        log.info("reading the targets' registries")
        rows = table(patterns, handlers, verbose)
        table_cache.put(rows)
    return rows


def ops(
    model: Model | Captured | Entries | None = None,
    args: Sequence[Any] | torch.Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    targets: str | Iterable[str] | None = None,
    core: bool = False,
    supported: bool | None = None,
    names: str | Iterable[str] | None = None,
    shapes: Shapes = None,
    dynamic: Dynamic = None,
    entry: str | None = None,
    verbose: bool = False,
) -> ModelOperators | SupportTable:
    """List a model's operators with their counts, dtypes and source lines, or with no model every forward overload.

    `model`, `args`, `kwargs`, `shapes`, `dynamic` and `entry` name the model, as `help(opcarve)` describes. With
    `core`, it is first decomposed to core ATen. A model gives `ModelOperators`, and no model gives a `SupportTable`.

    Each operator gets the verdict that each of the `targets` declares; `check` is what tries the real tools.
    `supported=True` keeps the operators that every target takes, and `supported=False` the others. `names` keeps those
    whose name contains one of these texts, or matches one that has a `*`. `verbose` passes on what the tools print.
    """
    patterns = [names] if isinstance(names, str) else list(names or ())
    handlers = named_handlers(targets or ())
    versions = tool_versions(handlers.values())
    if supported is not None and not handlers:
        raise InputError("--supported and --unsupported need a target; name one with -t")

    def is_kept(support: Mapping[str, Verdict]) -> bool:
        return supported is None or supported == all(verdict.ok for verdict in support.values())

    if model is None:
        if core or shapes or dynamic or entry:
            raise InputError("--core, --entry, --shape and --dynamic apply to a model; name one, or leave them out")
        rows = [row for row in _support_rows(patterns, handlers, verbose) if is_kept(row.support)]
        return SupportTable(tuple(handlers), tuple(rows), versions)

    label, calls = _model_calls(ModelRequest(model, args, kwargs, shapes, dynamic, entry), core)
    uses = _count_uses(calls)
    if patterns:
        uses = [use for use in uses if any(name_matches(use.op, pattern) for pattern in patterns)]
    if handlers:
        uses = [use for use in _with_support(uses, handlers, verbose) if is_kept(use.support)]
    return ModelOperators(label, core, len(calls), tuple(handlers), tuple(uses), versions)
