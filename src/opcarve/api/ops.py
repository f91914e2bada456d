"""`opcarve.ops`: a model's operators, or the support table of all of them."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from opcarve.capture.sources.saved_graph import SavedCall, saved_calls
from opcarve.common.files import user_path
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
    """List a model's operators, after decomposition if `core`; with no model, every forward overload.

    Each gets what the `targets` declare of it. `supported=True` keeps those that every target takes, and
    `supported=False` the others. `names` keeps those that contain one of these.
    """
    wanted = [names] if isinstance(names, str) else list(names or ())
    handlers = named_handlers(targets or ())
    versions = tool_versions(handlers.values())
    if supported is not None and not handlers:
        raise InputError("--supported and --unsupported need a target; name one with -t")

    def is_kept(support: Mapping[str, Verdict]) -> bool:
        return supported is None or supported == all(verdict.ok for verdict in support.values())

    if model is None:
        if core or shapes or dynamic or entry:
            raise InputError("--core, --entry, --shape and --dynamic apply to a model; name one, or leave them out")
        rows = _table(wanted, handlers, verbose)
        return SupportTable(tuple(handlers), tuple(row for row in rows if is_kept(row.support)), versions)

    if _is_saved(model) and not (core or shapes or dynamic or entry) and args is None and kwargs is None:
        label = os.fspath(model)  # type: ignore[arg-type]
        calls = saved_calls(user_path(label))
    else:
        from opcarve.capture.pipeline import capture_entries
        from opcarve.capture.request import ModelRequest

        entries = capture_entries(ModelRequest(model, args, kwargs, shapes, dynamic, entry), to_run=False)
        label, calls = entries.label, [call for each in entries.captured.values() for call in _calls_of(each, core)]
    uses = [use for use in _count(calls) if not wanted or any(name_matches(use.op, each) for each in wanted)]
    if handlers:
        found = _support([use.op for use in uses], handlers, verbose)
        uses = [replace(use, support=support) for use, support in zip(uses, found, strict=True) if is_kept(support)]
    return ModelOperators(label, core, len(calls), tuple(handlers), tuple(uses), versions)


def _is_saved(model: object) -> bool:
    if not isinstance(model, str | os.PathLike) or (text := os.fspath(model)) == "demo" or text.endswith(".py"):
        return False
    path = os.path.expanduser(text)  # noqa: PTH111 - the os.path tests below do not raise on an odd name.
    return os.path.isfile(path) or (text.endswith(".pt2") and not os.path.isdir(path))  # noqa: PTH112, PTH113


def _calls_of(model: Captured, core: bool) -> list[SavedCall]:
    from opcarve.capture.export.tracing import quiet_torch
    from opcarve.capture.graph.calls import calls_of, dtypes_of, inner_op

    calls = model.calls
    if core:
        log.info("decomposing")
        try:
            with quiet_torch():
                calls = calls_of(model.program.run_decompositions())
        except Exception as error:
            remedy = "`opcarve check -t core-aten` names the calls"
            raise InputError(f"torch cannot decompose {model.label}: {cause_of(error)}; {remedy}") from error
    return [SavedCall(inner_op(call), tuple(dtypes_of(call)), call.site) for call in calls]


def _count(calls: Iterable[SavedCall]) -> list[OperatorUse]:
    groups: dict[str, list[SavedCall]] = {}
    for call in calls:
        groups.setdefault(call.op, []).append(call)
    uses = [
        OperatorUse(
            op,
            len(group),
            tuple(sorted({dtype for call in group for dtype in call.dtypes})),
            tuple(dict.fromkeys(call.site for call in group)),
        )
        for op, group in groups.items()
    ]
    return sorted(uses, key=lambda use: (-use.count, use.op))


def _table(wanted: list[str], handlers: Mapping[str, Handler], verbose: bool) -> list[SupportRow]:
    stored = TableCache(wanted, handlers)
    if (rows := stored.get()) is None:
        from opcarve.operators.catalog.support_table import table

        log.info("reading the registries")
        stored.put(rows := table(wanted, handlers, verbose))
    return rows


def _support(ops: list[str], handlers: Mapping[str, Handler], verbose: bool) -> list[dict[str, Verdict]]:
    from opcarve.operators.catalog.declared import is_bookkeeping
    from opcarve.operators.catalog.support_table import support_of

    log.info("reading the registries")
    asked = [op for op in ops if not is_bookkeeping(op)]
    found = dict(zip(asked, support_of(asked, handlers, verbose), strict=True))
    return [found.get(op) or dict.fromkeys(handlers, Verdict("supported")) for op in ops]
