"""Checks a quantised build in two separate ways: whether its kernels are right, and how good the model still is."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property

from opcarve.common.records.build import Quality
from opcarve.native.emit.build import GeneratedSources
from opcarve.native.precision.outputs import output_kinds
from opcarve.native.verify.cases import TestCases
from opcarve.native.verify.observing import recording_activations
from opcarve.native.verify.rounded import decomposed_reference, rounded_reference
from opcarve.reference.comparison import Comparator, ComparisonResult, Fault
from opcarve.reference.eager import ReferenceResult, RunResult
from opcarve.reference.exported_run import ExportedRun
from opcarve.reference.quality import quality_of
from opcarve.reference.samples import Sample
from opcarve.reference.tolerance import Tolerance
from opcarve.runtime import Network

RunSamples = Callable[[Sequence[Sample]], Iterator[RunResult]]
"""Runs the build on a sequence of samples, from its first state."""


@dataclass(frozen=True)
class QuantisedChecks:
    """QuantisedChecks holds the checks that only a quantised build needs."""

    sources: GeneratedSources
    cases: TestCases

    @property
    def samples(self) -> list[Sample]:
        """The samples on which the kernels are checked: the examples and their variations."""
        return [expected.sample for expected in self.cases.sequences[0]]

    @cached_property
    def _graph_comparison(self) -> ComparisonResult:
        """The decomposed graph against eager. The kernels are compared with that graph, so it must be right first.

        Where the model quantises activations, the last bit can part those two as well, and only the error bound holds.
        """
        if self.sources.arrived_quantised:
            return ComparisonResult()
        reference = self.cases.reference
        actual = ExportedRun(decomposed_reference(reference, self.sources), self.samples).outcomes
        return Comparator(reference, self.cases.sequences[0], Tolerance()).compare(actual)

    def check_kernels(self, run: RunSamples, network: Network | None) -> ComparisonResult:
        """Compare the build with the model on the same rounded numbers, at the tolerance of full precision.

        `network` is what `run` runs, if its steps can be observed.
        """
        if self._graph_comparison.fault:
            return self._graph_comparison
        samples = self.samples
        with recording_activations(self.sources, network) if network else nullcontext() as recorded:
            actual = list(run(samples))
        reference = rounded_reference(self.cases.reference, self.sources, recorded)
        expected = []
        for index, values in enumerate(ExportedRun(reference, samples).outcomes):
            if isinstance(values, str):
                problem = f"with its weights rounded, the model fails on {samples[index]}: {values}"
                return ComparisonResult(fault=Fault(cause="quantisation", sample_index=index, problem=problem))
            expected.append(ReferenceResult(sample=samples[index], values=values))
        comparison = Comparator(reference, expected, Tolerance()).compare(actual)
        if fault := comparison.fault:
            comparison.fault = replace(fault, problem=f"with eager given the build's rounded weights, {fault.problem}")
        return comparison

    def quality(self, expected: Sequence[ReferenceResult], actual: Sequence[RunResult]) -> Iterator[Quality]:
        """Yield how near each output is to that of the unquantised model, by the measure that suits its kind."""
        for entry in self.sources.signatures:
            for name, (_, kind) in output_kinds(self.sources.graphs[entry]).items():
                pairs = [
                    (result[name], eager.values[name])
                    for eager, result in zip(expected, actual, strict=True)
                    if eager.sample.entry == entry and not isinstance(result, str)
                ]
                if figure := quality_of(entry, name, kind, pairs):
                    yield figure
