"""Caches the support table, since trying every operator's sample calls takes a minute or so for each target."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from opcarve.common.cache import Cache, digest
from opcarve.common.records.ops import SupportRow, Symbolic
from opcarve.operators.checking.result_cache import target_key, verdict_from_json
from opcarve.operators.checking.settings import Settings
from opcarve.operators.plan import Handler


def _with_tuples(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}


def _row_from_json(stored: Mapping[str, Any]) -> SupportRow:
    fields = _with_tuples(stored)
    fields["support"] = {target: verdict_from_json(verdict) for target, verdict in stored["support"].items()}
    fields["opsets"] = _with_tuples(stored["opsets"])
    if stored["symbolic"]:
        fields["symbolic"] = Symbolic(**_with_tuples(stored["symbolic"]))
    return SupportRow(**fields)


class TableCache:
    """The cache holds the rows for some name patterns and targets.

    It is not used once torch is imported, since the process may then have registered operators or conversions.
    """

    def __init__(self, patterns: Sequence[str], handlers: Mapping[str, Handler]) -> None:
        keys = [(target, target_key(handler, Settings())) for target, handler in handlers.items()]
        is_usable = keys and all(key for _, key in keys) and "torch" not in sys.modules
        self._key = digest(list(patterns), keys) if is_usable else None

    def get(self) -> list[SupportRow] | None:
        """Return the stored rows, or None if there are none."""
        stored = Cache("support").get(self._key) if self._key else None
        return None if stored is None else [_row_from_json(row) for row in stored]

    def put(self, rows: Sequence[SupportRow]) -> None:
        """Store the rows, if this process may use the cache."""
        if self._key:
            Cache("support").put(self._key, [asdict(row) for row in rows])
