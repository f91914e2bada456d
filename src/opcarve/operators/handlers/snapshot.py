"""Defines the target `snapshot:FILE`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from opcarve.common.records.verdicts import Verdict
from opcarve.errors import InputError
from opcarve.operators.plan import Options

if TYPE_CHECKING:
    from opcarve.capture.graph.calls import Call
    from opcarve.capture.model import Captured
    from opcarve.common.records.census import Snapshot
    from opcarve.operators.probe import Findings


@dataclass(frozen=True, eq=False)
class Installation:
    """A model passes if the installation of PyTorch whose snapshot is in FILE can run it on the CPU."""

    name: str = "snapshot"
    _snapshot: Snapshot | None = None

    def with_argument(self, argument: str) -> Installation:
        from opcarve.operators.catalog.snapshots import read_snapshot

        return Installation(f"snapshot:{argument}", read_snapshot(argument))

    def _require_snapshot(self) -> Snapshot:
        if self._snapshot is None:
            raise InputError("the target snapshot needs a file from `opcarve census -o`; write it as snapshot:FILE")
        return self._snapshot

    def accepts(self, call: Call, options: Options) -> Verdict:
        from opcarve.operators.catalog.compatibility import call_verdict

        return call_verdict(self._require_snapshot(), call)

    def judge(self, model: Captured) -> Findings:
        from opcarve.operators.catalog.compatibility import find_gaps

        return find_gaps(model, self._require_snapshot())


HANDLER = Installation()
