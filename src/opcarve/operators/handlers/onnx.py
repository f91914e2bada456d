"""Defines the target `onnx`, whose argument is an opset."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from opcarve.common.cache import versions
from opcarve.common.records.verdicts import Verdict
from opcarve.operators.plan import Options
from opcarve.operators.probe import Trial
from opcarve.operators.vendors.onnx.opsets import DEFAULT_OPSET, LEGACY_OPSETS, ONNX_PACKAGES, OPSETS, parse_opset

if TYPE_CHECKING:
    from opcarve.capture.graph.calls import Call


@dataclass(frozen=True)
class Onnx:
    """A model passes if torch's default ONNX exporter writes a valid file at the opset."""

    opset: int = DEFAULT_OPSET
    name = "onnx"
    extra = "onnx"
    sets_onnx_flag = True
    calls_export = True

    def with_argument(self, argument: str) -> Onnx:
        return Onnx(parse_opset(self.name, argument, OPSETS))

    def identity(self) -> Sequence[str]:
        return str(self.opset), *versions(*ONNX_PACKAGES)

    def alternatives(self) -> Sequence[str]:
        other_opsets = [f"onnx:{opset}" for opset in (OPSETS[-1], OPSETS[0]) if opset != self.opset]
        return *other_opsets, f"onnx-legacy:{min(self.opset, LEGACY_OPSETS[-1])}"

    def accepts(self, call: Call, options: Options) -> Verdict:
        from opcarve.operators.catalog.targets.onnx import onnx_support

        return onnx_support(self.opset).call_verdict(call)

    def declares(self, op: str) -> Verdict:
        from opcarve.operators.catalog.targets.onnx import onnx_support

        return onnx_support(self.opset).operator_verdict(op)

    def probe(self, trial: Trial) -> Verdict:
        from opcarve.operators.vendors.onnx import exporters

        exporters.validate(exporters.export_once(trial.sampled.program, trial.folder, self.opset))
        return Verdict("supported", "converted")


HANDLER = Onnx()
