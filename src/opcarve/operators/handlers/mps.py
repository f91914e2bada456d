"""Defines the target `mps`, which is PyTorch's backend for Apple's Metal."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opcarve.common.records.verdicts import Verdict
from opcarve.operators.plan import Options

if TYPE_CHECKING:
    from opcarve.capture.graph.calls import Call


class Mps:
    """A model passes if PyTorch declares an MPS kernel for each call. No GPU is needed, and none is used."""

    name = "mps"

    def accepts(self, call: Call, options: Options) -> Verdict:
        from opcarve.capture.graph.calls import dtypes_of
        from opcarve.operators.catalog.targets.devices import call_verdict

        if missing := [dtype for dtype in dtypes_of(call) if dtype in ("float64", "complex128")]:
            return Verdict("unsupported", reason=f"MPS has no {missing[0]} tensors")
        return call_verdict("MPS", call)

    def declares(self, op: str) -> Verdict:
        from opcarve.operators.catalog.targets.devices import operator_verdict

        return operator_verdict("MPS", op)


HANDLER = Mps()
