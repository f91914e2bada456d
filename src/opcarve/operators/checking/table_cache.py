"""The support table in the cache, since trying every operator's sample calls takes a minute or so for each target."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from opcarve.common.cache import Cache, digest
from opcarve.common.records.ops import SupportRow, Symbolic
from opcarve.common.records.verdicts import Verdict
from opcarve.operators.checking.result_cache import target_key
from opcarve.operators.checking.settings import Settings
from opcarve.operators.plan import Handler


def _tuples(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}


def _row(stored: Mapping[str, Any]) -> SupportRow:
    nested: dict[str, Any] = {
        "support": {target: Verdict(**_tuples(verdict)) for target, verdict in stored["support"].items()},
        "opsets": _tuples(stored["opsets"]),
        "symbolic": stored["symbolic"] and Symbolic(**_tuples(stored["symbolic"])),
    }
    return SupportRow(**_tuples(stored) | nested)


class TableCache:
    """It is not used once torch is imported: the process may then have registered operators or conversions."""

    def __init__(self, wanted: Sequence[str], handlers: Mapping[str, Handler]) -> None:
        keys = [(target, target_key(handler, Settings())) for target, handler in handlers.items()]
        is_usable = keys and all(key for _, key in keys) and "torch" not in sys.modules
        self._key = digest(list(wanted), keys) if is_usable else None

    def get(self) -> list[SupportRow] | None:
        stored = Cache("support").get(self._key) if self._key else None
        return None if stored is None else [_row(row) for row in stored]

    def put(self, rows: Sequence[SupportRow]) -> None:
        if self._key:
            Cache("support").put(self._key, [asdict(row) for row in rows])
