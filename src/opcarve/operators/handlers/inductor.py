"""Inductor: each call is lowered, or left to an ATen fallback, which runs but fuses with nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opcarve.common.records.verdicts import Verdict
from opcarve.operators.plan import Options
from opcarve.operators.probe import Trial

if TYPE_CHECKING:
    from opcarve.capture.graph.calls import Call


FALLBACK = "left to an ATen fallback"


class Inductor:
    name = "inductor"

    def accepts(self, call: Call, options: Options) -> Verdict:
        from opcarve.operators.catalog.targets.inductor import inductor

        return _with_fallback(inductor().of_call(call))

    def declares(self, op: str) -> Verdict:
        from opcarve.operators.catalog.targets.inductor import inductor

        return _with_fallback(inductor().of_operator(op))

    def probe(self, trial: Trial) -> Verdict:
        from opcarve.operators.vendors.inductor import fallbacks

        found = fallbacks(trial.sampled.program)
        return Verdict("supported", "converted", FALLBACK if found else "", found)


def _with_fallback(verdict: Verdict) -> Verdict:
    """What has no lowering still runs."""
    if verdict.status != "unsupported":
        return verdict
    return Verdict("supported", reason=f"{FALLBACK}: {verdict.reason}", into=verdict.into)


HANDLER = Inductor()
