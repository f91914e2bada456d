"""Defines the target `inductor`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opcarve.common.records.verdicts import Verdict
from opcarve.operators.plan import Options
from opcarve.operators.probe import Trial

if TYPE_CHECKING:
    from opcarve.capture.graph.calls import Call


_FALLBACK = "left to an ATen fallback"


class Inductor:
    """A call passes if Inductor lowers it, or leaves it to an ATen fallback, which runs but fuses with nothing."""

    name = "inductor"

    def accepts(self, call: Call, options: Options) -> Verdict:
        from opcarve.operators.catalog.targets.inductor import inductor_support

        return _with_fallback(inductor_support().call_verdict(call))

    def declares(self, op: str) -> Verdict:
        from opcarve.operators.catalog.targets.inductor import inductor_support

        return _with_fallback(inductor_support().operator_verdict(op))

    def probe(self, trial: Trial) -> Verdict:
        from opcarve.operators.vendors.inductor import fallbacks

        fallback_ops = fallbacks(trial.sampled.program)
        return Verdict("supported", "converted", _FALLBACK if fallback_ops else "", fallback_ops)


def _with_fallback(verdict: Verdict) -> Verdict:
    """Turn a refusal into a remark, since what has no lowering still runs."""
    if verdict.status != "unsupported":
        return verdict
    return Verdict("supported", reason=f"{_FALLBACK}: {verdict.reason}", into=verdict.into)


HANDLER = Inductor()
