"""Two questions of a build with narrow weights, answered apart: are its kernels right, and is the model still good?"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property

from opcarve.common.records.build import Quality
from opcarve.native.emit.folder import GeneratedSources
from opcarve.native.precision.outputs import output_kinds
from opcarve.native.verify.cases import TestCases
from opcarve.native.verify.rounded import decomposed, on_stored_numbers, recording_levels
from opcarve.reference.comparison import Comparator, ComparisonResult, Fault
from opcarve.reference.eager import ReferenceResult, RunResult
from opcarve.reference.exported_run import ExportedRun
from opcarve.reference.quality import quality_of
from opcarve.reference.samples import Sample
from opcarve.reference.tolerance import Tolerance
from opcarve.runtime import Network


@dataclass(frozen=True)
class NarrowJudge:
    written: GeneratedSources
    questions: TestCases

    @property
    def samples(self) -> list[Sample]:
        """Those on which the kernels are judged: the examples and their variations."""
        return [answer.sample for answer in self.questions.sequences[0]]

    @cached_property
    def _graph_judgement(self) -> ComparisonResult:
        """The kernels are held against the decomposed graph, so first that is held against eager.

        Where the model rounds to levels, the last bit can part those two as well. Only the error bound then joins them.
        """
        if self.written.arrived_quantised:
            return ComparisonResult()
        oracle = self.questions.oracle
        outcomes = ExportedRun(decomposed(oracle, self.written), self.samples).outcomes
        return Comparator(oracle, self.questions.sequences[0], Tolerance()).compare(outcomes)

    def judge_kernels(
        self, run: Callable[[Sequence[Sample]], Iterator[RunResult]], network: Network | None
    ) -> ComparisonResult:
        """At the tolerance of a build in full precision. `network` is what `run` runs, if it can be watched."""
        if self._graph_judgement.fault:
            return self._graph_judgement
        with recording_levels(self.written, network) if network else nullcontext() as levels:
            outcomes = list(run(self.samples))
        oracle, answers = on_stored_numbers(self.questions.oracle, self.written, levels), []
        for place, values in enumerate(ExportedRun(oracle, self.samples).outcomes):
            if isinstance(values, str):
                problem = f"with its weights rounded, the model fails on {self.samples[place]}: {values}"
                return ComparisonResult(fault=Fault(cause="quantisation", sample_index=place, problem=problem))
            answers.append(ReferenceResult(sample=self.samples[place], values=values))
        judgement = Comparator(oracle, answers, Tolerance()).compare(outcomes)
        # A reference that follows the build's activations hides most of eager's own distance from float64, so the
        # ratio of the two distances overstates ours. Only an error too large to be rounding then counts.
        if levels and judgement.fault and judgement.fault.cause == "rounding":
            judgement.fault = None
        if fault := judgement.fault:
            judgement.fault = replace(fault, problem=f"with eager given the build's rounded weights, {fault.problem}")
        return judgement

    def quality(self, answers: Sequence[ReferenceResult], outcomes: Sequence[RunResult]) -> Iterator[Quality]:
        for entry in self.written.signatures:
            for name, (_, kind) in output_kinds(self.written.entries[entry]).items():
                pairs = [
                    (outcome[name], answer.values[name])
                    for answer, outcome in zip(answers, outcomes, strict=True)
                    if answer.sample.entry == entry and not isinstance(outcome, str)
                ]
                if found := quality_of(entry, name, kind, pairs):
                    yield found
