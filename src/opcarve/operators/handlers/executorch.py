"""ExecuTorch with no delegate: the program lowers, loads, runs and matches eager."""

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
    name = "executorch"
    extra = "executorch"
    calls_export = True

    def identity(self) -> Sequence[str]:
        return versions("executorch")

    def accepts(self, call: Call, options: Options) -> Verdict:
        from opcarve.operators.catalog.targets.edge import executorch

        return executorch().of_call(call)

    def declares(self, op: str) -> Verdict:
        from opcarve.operators.catalog.targets.edge import executorch

        return executorch().of_operator(op)

    def probe(self, trial: Trial) -> Verdict:
        from opcarve.capture.graph.signature import user_outputs
        from opcarve.operators.vendors.executorch import programs

        sampled = trial.sampled
        buffer, count = programs.lower(sampled.program).buffer, len(user_outputs(sampled.program))

        def start() -> Run:
            method = unused.pop() if unused else programs.load(buffer)

            def run(leaves: list[Any]) -> list[Any]:
                outputs = programs.run(method, leaves)
                for place, value in zip(sampled.written_inputs, outputs[: len(outputs) - count], strict=False):
                    leaves[place].copy_(value)
                return sampled.computed(outputs[len(outputs) - count :])

            return run

        try:
            trial.reach("load")
            unused = [programs.load(buffer)]
            return trial.execute(lambda leaves: start()(leaves), start)
        except RuntimeError as error:
            raise OpcarveError(programs.explain(error, trial.printed())) from error


HANDLER = ExecuTorch()
