"""CUDA, as PyTorch declares it. No GPU is needed; where there is one, `check` runs the calls on it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opcarve.common.records.verdicts import Verdict
from opcarve.operators.plan import Options

if TYPE_CHECKING:
    from opcarve.capture.graph.calls import Call


class Cuda:
    name = "cuda"

    def accepts(self, call: Call, options: Options) -> Verdict:
        from opcarve.operators.catalog.targets.devices import device_verdict

        return device_verdict("CUDA", call)

    def device(self) -> str | None:
        import torch

        return "cuda" if torch.cuda.is_available() else None

    def declares(self, op: str) -> Verdict:
        from opcarve.operators.catalog.targets.devices import operator_verdict

        return operator_verdict("CUDA", op)


HANDLER = Cuda()
