"""Defines the target `core-aten`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opcarve.common.records.verdicts import Verdict
from opcarve.operators.plan import Options
from opcarve.operators.probe import Trial

if TYPE_CHECKING:
    from opcarve.capture.graph.calls import Call


class CoreAten:
    """A model passes if torch's default decompositions leave nothing outside the core ATen set."""

    name = "core-aten"
    calls_export = True

    def accepts(self, call: Call, options: Options) -> Verdict:
        from opcarve.operators.catalog.targets.edge import core_aten_support

        return core_aten_support().call_verdict(call)

    def declares(self, op: str) -> Verdict:
        from opcarve.operators.catalog.targets.edge import core_aten_support

        return core_aten_support().operator_verdict(op)

    def probe(self, trial: Trial) -> Verdict:
        from opcarve.capture.graph.calls import calls_of, inner_op
        from opcarve.operators.catalog.declared import is_bookkeeping
        from opcarve.operators.catalog.targets.edge import core_aten_support, is_core

        ops = dict.fromkeys(map(inner_op, calls_of(trial.sampled.program.run_decompositions())))
        if outside := [op for op in ops if not is_core(op) and not is_bookkeeping(op)]:
            return Verdict("unsupported", "converted", core_aten_support().missing_reason.format(", ".join(outside)))
        return Verdict("supported", "converted")


HANDLER = CoreAten()
