"""Defines the target `executorch`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from opcarve.common.cache import versions
from opcarve.common.records.verdicts import Verdict
from opcarve.errors import OpcarveError
from opcarve.operators.plan import Options
from opcarve.operators.probe import Run, Trial

if TYPE_CHECKING:
    from opcarve.capture.graph.calls import Call


class ExecuTorch:
    """A model passes if it lowers with no delegate, loads, runs and matches eager."""

    name = "executorch"
    extra = "executorch"
    calls_export = True

    def identity(self) -> Sequence[str]:
        return versions("executorch")

    def accepts(self, call: Call, options: Options) -> Verdict:
        from opcarve.operators.catalog.targets.edge import executorch_support

        return executorch_support().call_verdict(call)

    def declares(self, op: str) -> Verdict:
        from opcarve.operators.catalog.targets.edge import executorch_support

        return executorch_support().operator_verdict(op)

    def probe(self, trial: Trial) -> Verdict:
        from opcarve.capture.graph.signature import user_outputs
        from opcarve.operators.vendors.executorch import programs

        sampled = trial.sampled
        buffer = programs.lower(sampled.program).buffer
        output_count = len(user_outputs(sampled.program))

        def start() -> Run:
            """Return a run on a method with fresh state."""
            method = preloaded.pop() if preloaded else programs.load(buffer)

            def run(leaves: list[Any]) -> list[Any]:
                written, outputs = programs.split_results(programs.run(method, leaves), output_count)
                for index, value in zip(sampled.written_inputs, written, strict=False):
                    leaves[index].copy_(value)
                return sampled.computed(outputs)

            return run

        try:
            trial.reach("load")
            preloaded = [programs.load(buffer)]  # A failure to load must show before the stage `run`.
            return trial.execute(lambda leaves: start()(leaves), start)
        except RuntimeError as error:
            raise OpcarveError(programs.explain(error, trial.printed())) from error


HANDLER = ExecuTorch()
