"""opcarve's own C kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opcarve.common.records.verdicts import Verdict
from opcarve.operators.plan import Options, Runner

if TYPE_CHECKING:
    from opcarve.capture.graph.calls import Call
    from opcarve.capture.model import Captured
    from opcarve.capture.partition import Partition


class Native:
    name = "native"
    compiles_weights = True

    def accepts(self, call: Call, options: Options) -> Verdict:
        from opcarve.native import support

        if not options.static_kernels:
            return Verdict("unsupported", reason="static kernels are turned off")
        return support.verdict(call)

    def declares(self, op: str) -> Verdict:
        from opcarve.operators.catalog.targets.native import native

        return native().of_operator(op)

    def require_whole_ranges(self, model: Captured) -> None:
        from opcarve.common.records.manifest import UNNAMED_ENTRY
        from opcarve.native.compiler import lower_or_refuse
        from opcarve.native.frontend.holes import refuse_holes

        refuse_holes(lower_or_refuse({UNNAMED_ENTRY: model}, self))

    def prepare(self, piece: Partition, options: Options) -> Runner:
        from opcarve.native.partitions import prepare

        return prepare(piece, options.threads)


HANDLER = Native()
