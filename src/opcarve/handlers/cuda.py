"""CUDA, as native_functions.yaml declares it. No GPU is needed, and none is used."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opcarve.plan import Options
from opcarve.records.verdicts import Verdict

if TYPE_CHECKING:
    from opcarve.capture.calls import Call


class Cuda:
    name = "cuda"

    def accepts(self, call: Call, options: Options) -> Verdict:
        from opcarve.catalog.backends import backend

        return backend("CUDA").of_call(call)

    def declares(self, op: str) -> Verdict:
        from opcarve.catalog.backends import backend

        return backend("CUDA").of_operator(op)


HANDLER = Cuda()
