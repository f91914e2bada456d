"""Defines the target `cuda`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opcarve.common.records.verdicts import Verdict
from opcarve.operators.plan import Options

if TYPE_CHECKING:
    from opcarve.capture.graph.calls import Call


class Cuda:
    """A model passes if PyTorch declares a CUDA kernel for each call. Where there is a GPU, `check` runs them on it."""

    name = "cuda"

    def accepts(self, call: Call, options: Options) -> Verdict:
        from opcarve.operators.catalog.targets.devices import call_verdict

        return call_verdict("CUDA", call)

    def device(self) -> str | None:
        import torch

        return "cuda" if torch.cuda.is_available() else None

    def declares(self, op: str) -> Verdict:
        from opcarve.operators.catalog.targets.devices import operator_verdict

        return operator_verdict("CUDA", op)


HANDLER = Cuda()
