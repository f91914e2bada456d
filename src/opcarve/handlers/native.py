"""opcarve's own C kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opcarve.plan import Options
from opcarve.records.verdicts import Verdict

if TYPE_CHECKING:
    from opcarve.capture.calls import Call


class Native:
    name = "native"

    def accepts(self, call: Call, options: Options) -> Verdict:
        from opcarve.native import support

        if not options.static_kernels:
            return Verdict("unsupported", reason="static kernels are turned off")
        return support.verdict(call)


HANDLER = Native()
