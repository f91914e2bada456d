"""torch's TorchScript-based ONNX exporter: it writes a valid file at the opset."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from opcarve.cache import versions
from opcarve.catalog.opsets import DEFAULT_OPSET, LEGACY_OPSETS, ONNX_PACKAGES, parse_opset
from opcarve.plan import Options
from opcarve.probe import Trial
from opcarve.records.verdicts import Verdict

if TYPE_CHECKING:
    from opcarve.capture.calls import Call


@dataclass(frozen=True)
class OnnxLegacy:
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
        from opcarve.catalog.declared import is_bookkeeping

        # The exporter traces the module itself, and never sees what torch.export adds.
        if is_bookkeeping(call.op) or call.op.startswith(("aten::lift_fresh", "higher_order::wrap")):
            return Verdict("supported")
        return self.declares(call.op)

    def declares(self, op: str) -> Verdict:
        from opcarve.catalog.onnx_support import legacy_verdict

        return legacy_verdict(op, self.opset)

    def probe(self, trial: Trial) -> Verdict:
        from opcarve.vendors.onnx import exporters

        sampled, path = trial.sampled, trial.folder / f"legacy{self.opset}.onnx"
        with sampled.inputs() as (args, kwargs):
            exporters.export_legacy(sampled.program, args, kwargs, path, self.opset, sampled.module)
        exporters.validate(path)
        return Verdict("supported", "converted")


HANDLER = OnnxLegacy()
