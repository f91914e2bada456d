"""`diff`: what changed between two saved results."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opcarve.api import budgets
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
    description: str
    read: Callable[[Any, str], Any]
    """From the file's JSON document, where it has one, and its path."""
    compare: Callable[[Any, Any, str, str], Diff]


_LIST = _Kind("an operator list", lambda _, path: read_list(path), compare_lists)
# Saved JSON results by their `kind` field. A new kind adds a row here and a printer in render/diff.py.
_KINDS = {
    snapshots.KIND: _Kind("a snapshot", snapshots.snapshot_from, compare_snapshots),
    metrics.KIND: _Kind("a metrics result", budgets.result_from, budgets.compare_results),
}


def _identify(path: str) -> tuple[_Kind, Any]:
    text = json_object(read_text(path))
    # A YAML list may open with a brace too, but has no such field.
    document = parse_json(text, path) if text and '"format"' in text else None
    if not isinstance(document, dict) or "format" not in document:
        return _LIST, None
    if str(document.get("kind")) not in _KINDS:
        remedy = "give files written by `opcarve census -o`, `opcarve metrics -o` or `opcarve select -o`"
        raise InputError(f"{path} is a report that diff cannot compare; {remedy}")
    return _KINDS[document["kind"]], document


def diff(before: str | os.PathLike[str], after: str | os.PathLike[str]) -> Diff:
    """Compare two snapshots, two operator lists or two metrics results."""
    before, after = os.fspath(before), os.fspath(after)
    (kind, old), (other, new) = _identify(before), _identify(after)
    if kind is not other:
        raise InputError(f"{before} is {kind.description} and {after} is {other.description}; give two of one kind")
    return kind.compare(kind.read(old, before), kind.read(new, after), before, after)
