"""Defines the target `onnx-legacy`, whose argument is an opset."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from opcarve.common.cache import versions
from opcarve.common.records.verdicts import Verdict
from opcarve.operators.plan import Options
from opcarve.operators.probe import Findings, Trial
from opcarve.operators.vendors.onnx.opsets import DEFAULT_OPSET, LEGACY_OPSETS, ONNX_PACKAGES, parse_opset

if TYPE_CHECKING:
    from opcarve.capture.eager.model import EagerModel
    from opcarve.capture.graph.calls import Call
    from opcarve.capture.sizes import Ranges


@dataclass(frozen=True)
class OnnxLegacy:
    """A model passes if torch's TorchScript-based ONNX exporter writes a valid file at the opset."""

    opset: int = DEFAULT_OPSET
    name = "onnx-legacy"
    extra = "onnx"
    sets_onnx_flag = True

    def with_argument(self, argument: str) -> OnnxLegacy:
        return OnnxLegacy(parse_opset(self.name, argument, LEGACY_OPSETS))

    def identity(self) -> Sequence[str]:
        return str(self.opset), *versions(*ONNX_PACKAGES)

    def alternatives(self) -> Sequence[str]:
        newer = [f"{self.name}:{LEGACY_OPSETS[-1]}"] if self.opset < LEGACY_OPSETS[-1] else []
        return *newer, f"onnx:{DEFAULT_OPSET}"

    def accepts(self, call: Call, options: Options) -> Verdict:
        from opcarve.operators.catalog.targets.onnx_legacy import call_verdict

        return call_verdict(call, self.opset)

    def declares(self, op: str) -> Verdict:
        from opcarve.operators.catalog.targets.onnx_legacy import operator_verdict

        return operator_verdict(op, self.opset)

    def judge_module(self, source: EagerModel, ranges: Ranges, folder: Path, *, quick: bool) -> Findings:
        from opcarve.operators.catalog.targets.onnx_legacy_modules import find_gaps

        return find_gaps(source, ranges, folder / "model.onnx", self.opset, quick=quick)

    def probe(self, trial: Trial) -> Verdict:
        from opcarve.operators.vendors.onnx import exporters

        sampled = trial.sampled
        path = trial.folder / f"legacy{self.opset}.onnx"
        with sampled.inputs() as (args, kwargs):
            exporters.export_legacy(sampled.program, args, kwargs, path, self.opset, sampled.module)
        exporters.validate(path)
        return Verdict("supported", "converted")


HANDLER = OnnxLegacy()
