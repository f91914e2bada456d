"""`snapshot:FILE`: another installation of PyTorch, as its census describes it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from opcarve.errors import InputError
from opcarve.plan import Options
from opcarve.records.verdicts import Verdict

if TYPE_CHECKING:
    from opcarve.capture.calls import Call
    from opcarve.capture.model import Captured
    from opcarve.probe import Findings
    from opcarve.records.census import Snapshot


@dataclass(frozen=True, eq=False)
class Installation:
    name: str = "snapshot"
    _snapshot: Snapshot | None = None

    def with_argument(self, argument: str) -> Installation:
        from opcarve.catalog.snapshots import read_snapshot

        return Installation(f"snapshot:{argument}", read_snapshot(argument))

    def _census(self) -> Snapshot:
        if self._snapshot is None:
            raise InputError("the target snapshot needs a file from `opcarve census -o`; write it as snapshot:FILE")
        return self._snapshot

    def accepts(self, call: Call, options: Options) -> Verdict:
        from opcarve.catalog.compatibility import call_verdict

        return call_verdict(self._census(), call)

    def judge(self, model: Captured) -> Findings:
        from opcarve.catalog.compatibility import judge

        return judge(model, self._census())


HANDLER = Installation()
