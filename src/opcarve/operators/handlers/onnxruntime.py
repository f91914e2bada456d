"""Defines the target and handler `onnxruntime`, whose argument is an opset."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from opcarve.common.cache import versions
from opcarve.common.records.verdicts import Verdict
from opcarve.errors import listed
from opcarve.operators.plan import Declined, Options, Runner
from opcarve.operators.probe import Trial
from opcarve.operators.vendors.onnx.opsets import DEFAULT_OPSET, ONNX_PACKAGES, OPSETS, parse_opset

if TYPE_CHECKING:
    from opcarve.capture.graph.calls import Call
    from opcarve.capture.partition import Partition


@dataclass(frozen=True)
class OnnxRuntime:
    """A model passes if the default exporter's file loads and runs on the CPU provider, and matches eager."""

    opset: int = DEFAULT_OPSET
    name = "onnxruntime"
    extra = "onnx"
    sets_onnx_flag = True
    calls_export = True

    def with_argument(self, argument: str) -> OnnxRuntime:
        return OnnxRuntime(parse_opset(self.name, argument, OPSETS))

    def identity(self) -> Sequence[str]:
        return str(self.opset), *versions(*ONNX_PACKAGES, "onnxruntime", "onnxruntime-gpu")

    def alternatives(self) -> Sequence[str]:
        return [f"{self.name}:{opset}" for opset in (OPSETS[-1], OPSETS[0]) if opset != self.opset]

    def accepts(self, call: Call, options: Options) -> Verdict:
        from opcarve.operators.catalog.targets.onnx import onnx_support

        return onnx_support(self.opset).call_verdict(call)

    def declares(self, op: str) -> Verdict:
        from opcarve.operators.catalog.targets.onnx import onnx_support

        return onnx_support(self.opset).operator_verdict(op)

    def probe(self, trial: Trial) -> Verdict:
        from opcarve.operators.vendors.onnx import exporters, runtime
        from opcarve.reference.persistent_state import persistent_state

        sampled = trial.sampled
        path = exporters.export_once(sampled.program, trial.folder, self.opset)
        trial.reach("load")
        session = runtime.open_session(path)

        def run(leaves: list[Any]) -> list[Any]:
            outputs = runtime.run(session, sampled.variable(leaves))
            expected = sampled.expected[0]
            surplus = outputs[len(expected) :]  # It is passed on, so that the comparison reports it.
            return [*map(runtime.like_eager, outputs, expected), *surplus]

        # An ONNX file holds no state, so one session serves as many as are asked for.
        verdict = trial.execute(run, lambda: run)
        is_right_at_first = verdict.ok or verdict.reason.startswith("in call ")
        if is_right_at_first and sampled.is_whole and (names := persistent_state(sampled.program)):
            reason = f"the file freezes {listed(names)}, which later calls read; make that state an input and an output"
            if not verdict.ok:
                reason += f" ({verdict.reason})"
            return Verdict("unsupported", "executed", reason, stage="wrong")
        return verdict

    def prepare(self, partition: Partition, options: Options) -> Runner:
        import torch

        from opcarve.capture.export.tracing import quiet_torch
        from opcarve.common.folder_cache import open_cached
        from opcarve.operators.vendors.onnx import exporters, runtime
        from opcarve.operators.vendors.reasons import reason_for

        try:
            with quiet_torch():
                session = open_cached(
                    partition.key(self.name, self.identity()),
                    lambda folder: exporters.export(partition.program, folder / "partition.onnx", self.opset),
                    lambda folder: runtime.open_session(folder / "partition.onnx", options.threads),
                )
        except Exception as error:
            raise Declined(reason_for(error)) from error
        traced = [node.meta["val"] for node in partition.outputs]

        def run(*inputs: Any) -> list[Any]:
            pairs = zip(runtime.run(session, inputs), traced, strict=True)
            return [
                runtime.like_eager(output, like) if torch.is_tensor(like) else output.item() for output, like in pairs
            ]

        return run


HANDLER = OnnxRuntime()
