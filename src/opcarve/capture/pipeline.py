"""Every entry of a model: the items of a dict, or the programs of a `.pt2` file."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opcarve.capture.eager.model import EagerModel
from opcarve.capture.export.tracing import export
from opcarve.capture.export.tracing_mode import require_unwritten_constants
from opcarve.capture.graph.calls import Call
from opcarve.capture.model import Captured, Model, capture_found, resolve_model
from opcarve.capture.sizes import Dynamic, Shapes, parse_dynamic, parse_shapes, sizes_for_entry
from opcarve.capture.sources.saved_buffers import reunite
from opcarve.capture.state.tracking import changes_python_objects
from opcarve.common.records.manifest import UNNAMED_ENTRY
from opcarve.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Entries:
    """A model that was given alone is the one entry UNNAMED."""

    label: str
    """The model as the user named it."""
    captured: Mapping[str, Captured]

    @property
    def calls(self) -> list[Call]:
        return [call for each in self.captured.values() for call in each.calls]

    def only(self, doing: str) -> Captured:
        """The one graph, for work that cannot take several."""
        if len(self.captured) > 1:
            raise InputError(
                f"{doing} takes one entry, and {self.label} has {', '.join(self.captured)}; choose one with --entry"
            )
        return next(iter(self.captured.values()))


def export_with_shared_state(entries: dict[str, Captured]) -> dict[str, Captured]:
    """What one entry keeps in Python another may read. So if any keeps something, all are exported again, together."""
    require_unwritten_constants([entry.program for entry in entries.values()])
    sources = {
        name: (EagerModel(each.module, each.args, each.kwargs), each.ranges)
        for name, each in entries.items()
        if each.module is not None
    }
    if len(sources) < 2 or not any(changes_python_objects(each.program) for each in entries.values()):
        return entries
    exported = dict(zip(sources, export(list(sources.values()), may_specialise=True), strict=True))
    require_unwritten_constants([program for program, _ in exported.values()])
    return entries | {
        name: replace(entries[name], program=program, problem=problem) for name, (program, problem) in exported.items()
    }


def _reviewed(entries: Entries, to_run: bool) -> Entries:
    for name, each in entries.captured.items():
        if each.problem:
            problem = each.problem if name == UNNAMED_ENTRY else f"in the entry {name}, {each.problem}"
            if to_run:
                raise InputError(problem)
            log.warning("%s", problem)
    return entries


def capture_entries(
    model: Model | Captured | Entries,
    args: Sequence[Any] | torch.Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    shapes: Shapes = None,
    dynamic: Dynamic = None,
    entry: str | None = None,
    check_names: Callable[[Collection[str]], None] = lambda _: None,
    to_run: bool = True,
    may_specialise: bool = False,
) -> Entries:
    """Capture all entries, or only `entry`, as a model on its own. `check_names` may refuse before the slow export.

    A model that its programs would get wrong is refused. Unless they are `to_run`, that is only a warning.
    `may_specialise` is for the native compiler, which exports again where a program holds at only one length of an axis.
    """
    if isinstance(model, Entries):
        return model
    if isinstance(model, Captured):
        return Entries(model.label, {UNNAMED_ENTRY: model})
    sizes, ranges = parse_shapes(shapes), parse_dynamic(dynamic)
    found = resolve_model(model, sizes)
    if entry is not None or not found.entries:
        captured = capture_found(found, args, kwargs, sizes, ranges, entry, may_specialise=may_specialise)
        return _reviewed(Entries(captured.label, {UNNAMED_ENTRY: captured}), to_run)
    check_names(found.entries)
    if len(found.entries) > 1 and (args is not None or kwargs is not None):
        raise InputError(f"{found.label} has several entries, each with its own example inputs; give none beside it")
    names = list(found.entries)
    for name in names:  # A misspelt option is refused before any entry is exported.
        sizes_for_entry(name, names, sizes, ranges, bare=len(names) == 1)
    entries = {}
    for name in names:
        try:
            entries[name] = capture_found(found, args, kwargs, sizes, ranges, name, may_specialise=may_specialise)
        except InputError as error:
            raise type(error)(f"in the entry {name}, {error}") from error
    if found.saved:
        reunite({name: each.program for name, each in entries.items()}, found.label)
    return _reviewed(Entries(found.label, export_with_shared_state(entries)), to_run)
