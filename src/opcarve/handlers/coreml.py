"""Core ML: coremltools converts the program. Nothing is run, since only macOS could."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from opcarve.cache import versions
from opcarve.plan import Options
from opcarve.probe import Trial
from opcarve.records.verdicts import Verdict

if TYPE_CHECKING:
    from opcarve.capture.calls import Call


class CoreML:
    name = "coreml"
    extra = "coreml"

    def identity(self) -> Sequence[str]:
        return versions("coremltools")

    def accepts(self, call: Call, options: Options) -> Verdict:
        from opcarve.catalog.declared import is_bookkeeping

        if is_bookkeeping(call.op) or call.op.startswith("higher_order::wrap"):
            return Verdict("supported")
        return self.declares(call.op)

    def declares(self, op: str) -> Verdict:
        from opcarve.vendors.coreml import translates

        return Verdict("supported") if translates(op) else Verdict("unsupported", reason="coremltools does not list it")

    def probe(self, trial: Trial) -> Verdict:
        from opcarve.vendors.coreml import convert

        convert(trial.sampled.program, trial.folder)
        return Verdict("supported", "converted")


HANDLER = CoreML()
