"""This module holds `diff`, which says what changed between two saved results."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opcarve.api.budgets import compare_results
from opcarve.api.saved_metrics import metrics_from_document
from opcarve.common.records import metrics
from opcarve.common.records.diff import Diff
from opcarve.errors import InputError
from opcarve.operators.catalog import snapshots
from opcarve.operators.catalog.changes import compare_snapshots
from opcarve.operators.oplists.changes import compare_lists
from opcarve.operators.oplists.read import read_list
from opcarve.operators.oplists.text import json_object, parse_json, read_text


@dataclass(frozen=True)
class _Kind:
    """A kind of saved result says how to read one, and how to compare two."""

    description: str
    read: Callable[[Any, str], Any]
    """This takes the file's JSON document, or None if it has none, and its path."""
    compare: Callable[[Any, Any, str, str], Diff]
    """This takes the two results, and then their paths."""


_OPERATOR_LIST = _Kind("an operator list", lambda _, path: read_list(path), compare_lists)
_JSON_KINDS = {
    snapshots.KIND: _Kind("a snapshot", snapshots.snapshot_from, compare_snapshots),
    metrics.KIND: _Kind("a metrics result", metrics_from_document, compare_results),
}
"""These are the saved JSON results by their `kind` field. A new one also needs a printer in render/diff.py."""


def _identify(path: str) -> tuple[_Kind, Any]:
    """Return the kind of a file, with its parsed document if it is one of opcarve's JSON results."""
    text = json_object(read_text(path))
    # An operator list in YAML may open with a brace too, but it has no such field.
    document = parse_json(text, path) if text and '"format"' in text else None
    if not isinstance(document, dict) or "format" not in document:
        return _OPERATOR_LIST, None
    if str(document.get("kind")) not in _JSON_KINDS:
        remedy = "give files written by `opcarve census -o`, `opcarve metrics -o` or `opcarve select -o`"
        raise InputError(f"{path} is a report that diff cannot compare; {remedy}")
    return _JSON_KINDS[document["kind"]], document


def diff(before: str | os.PathLike[str], after: str | os.PathLike[str]) -> Diff:
    """Compare two files that `census`, `select` or `metrics` saved.

    Two snapshots give a `SnapshotDiff`, two operator lists a `ListDiff`, and two metrics results a `MetricsDiff`. In
    each, `same` is true if nothing changed. A file's kind is told by its contents, and `InputError` is raised if one
    is damaged or if the two are of different kinds.
    """
    before, after = os.fspath(before), os.fspath(after)
    kind, old_document = _identify(before)
    new_kind, new_document = _identify(after)
    if kind is not new_kind:
        raise InputError(f"{before} is {kind.description} and {after} is {new_kind.description}; give two of one kind")
    return kind.compare(kind.read(old_document, before), kind.read(new_document, after), before, after)
