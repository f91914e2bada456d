"""This module compares a runtime's results with eager's, and tells rounding from a fault.

An output within its tolerance is right. For one outside it, these are asked in turn, and the first "yes" decides:

1. Does eager differ from its own exported program? Then no runtime that starts from the program can match it.
2. Is the runtime about as near to the float64 result as eager is? Then both only round, and it is right, unless
   rounding has left nothing of the result to compare.
3. Does it give what the model gives when a tie is broken the other way? Then the result is not determined.
4. Is it about as near as eager is when its sums round another way? Where a model magnifies the rounding of a few
   values, eager's own error is one draw from a wide spread, and may be small by luck. Then it is right, as in 2.

What is left is a divergence. Throughout, an `index` is the position of a sample in its sequence.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opcarve.common.compare import as_array, compare, differing
from opcarve.common.records.build import Cause, Rounding
from opcarve.reference.eager import EagerReference, ReferenceResult, RunResult
from opcarve.reference.exported_run import ExportedRun
from opcarve.reference.tolerance import (
    ROUNDING_FACTOR,
    ElementTolerance,
    Tolerance,
    default_tolerance,
    relative_error,
    times_as_far,
)

_DIVERGENCE_FACTOR = 4 * ROUNDING_FACTOR
"""Up to this many times eager's error, a refused result is put down to rounding and not to a wrong kernel."""
_MAX_OTHER_ROUNDINGS = 8
"""Every further run with other roundings makes it a few times less likely that all of eager's draws are lucky."""
_MOSTLY_NOISE = 0.5
"""Where rounding takes a result this far from float64's, as a share of its norm, any result would be as near."""
_MIN_LARGE_INPUT = 1 << 20
"""A call changes little of a written input with this many elements, such as a KV cache."""

_BySample = dict[int, Any]
"""These are the values of one output, by the sample's index."""


@dataclass(frozen=True, kw_only=True)
class Fault:
    """A fault says on which sample and output a runtime is wrong, and why."""

    cause: Cause
    sample_index: int
    output: str = ""
    """The output's name, which is empty if the runtime gave no results."""
    problem: str


@dataclass(kw_only=True)
class ComparisonResult:
    """This record holds the first fault of a runtime, if it has one, and the size of its errors."""

    fault: Fault | None = None
    max_error: float = 0.0
    relative_error: float | None = None
    rounding: list[Rounding] = field(default_factory=list)
    """The outputs that are outside the tolerance and right all the same."""
    undetermined: dict[int, str] = field(default_factory=dict)
    """A line for every synthetic sample that holds a tie and so proves nothing, by its index."""


@dataclass(frozen=True, kw_only=True)
class _Output:
    """This record holds one output of one entry, on all of that entry's samples."""

    name: str
    actual: _BySample
    eager: _BySample
    default_tolerance: ElementTolerance
    offsets: Mapping[int, NDArray[np.intp]]
    """Of a large input that the model writes to, the values are only those at these offsets, where they changed."""

    def values_in(self, run: ExportedRun) -> _BySample:
        """Return its values in another run, wherever that gave one of the right shape."""
        values = {}
        for index, expected in self.eager.items():
            result = run.outcomes[index]
            if isinstance(result, dict):
                value = _elements_at(result[self.name], self.offsets.get(index))
                if np.shape(value) == np.shape(expected):
                    values[index] = value
        return values


def _elements_at(value: Any, offsets: NDArray[np.intp] | None) -> Any:
    return value if offsets is None else value.reshape(-1)[offsets]


def _changed_offsets(before: Any, *afters: Any) -> NDArray[np.intp]:
    """Return the offsets of the floats whose bits have changed in any of some versions of an array."""
    old, *news = (array.view(f"u{array.itemsize}") for array in map(as_array, (before, *afters)))
    return np.flatnonzero(reduce(np.logical_or, (new != old for new in news)))


class Comparator:
    """A comparator checks any number of runtimes against one sequence of eager's results.

    The other runs of the model, such as the one in float64, are made only when an output needs them, and only once.
    """

    def __init__(self, reference: EagerReference, expected: Sequence[ReferenceResult], tolerance: Tolerance) -> None:
        self._reference = reference
        self._expected = expected
        self._tolerance = tolerance
        self._other_roundings: dict[int, ExportedRun] = {}
        self.samples = [result.sample for result in expected]

    def compare(self, results: Sequence[RunResult]) -> ComparisonResult:
        """Compare a runtime's results, one for every sample, with eager's."""
        if fault := next(self._structural_faults(results), None):
            return ComparisonResult(fault=fault, max_error=np.inf)
        comparison = ComparisonResult()
        compare_output = self._compare_elements if self._tolerance.error_bound is None else self._compare_norms
        faults = [compare_output(output, comparison) for output in self._outputs(results)]
        comparison.fault = min(filter(None, faults), key=lambda fault: fault.sample_index, default=None)
        return comparison

    @cached_property
    def _exported_run(self) -> ExportedRun:
        return ExportedRun(self._reference, self.samples)

    @cached_property
    def _float64_run(self) -> ExportedRun:
        return ExportedRun(self._reference, self.samples, in_float64=True)

    @cached_property
    def _nudged_runs(self) -> list[ExportedRun]:
        return [ExportedRun(self._reference, self.samples, in_float64=True, nudge=nudge) for nudge in (1, -1)]

    @cached_property
    def _ties(self) -> dict[int, str]:
        """Return the call that met a tie, for every sample on which one did."""
        nudged_up, nudged_down = self._nudged_runs
        return nudged_down.ties | nudged_up.ties

    def _run_with_other_rounding(self, seed: int) -> ExportedRun:
        if seed not in self._other_roundings:
            self._other_roundings[seed] = ExportedRun(self._reference, self.samples, seed=seed)
        return self._other_roundings[seed]

    def _fault(self, cause: Cause, name: str, index: int, problem: str) -> Fault:
        return Fault(
            cause=cause, sample_index=index, output=name, problem=f"{name} on {self.samples[index]}: {problem}"
        )

    def _structural_faults(self, results: Sequence[RunResult]) -> Iterator[Fault]:
        """Yield a fault for every failure, wrong shape or wrong dtype, which leaves no elements to compare."""
        for index, (expected, result) in enumerate(zip(self._expected, results, strict=True)):
            if isinstance(result, str):
                yield Fault(cause="failure", sample_index=index, problem=f"it fails on {expected.sample}: {result}")
                continue
            for name, value in expected.values.items():
                actual, eager = as_array(result[name]), as_array(value)
                if (actual.shape, actual.dtype) != (eager.shape, eager.dtype):
                    findings = compare(actual, eager).problem, self._exported_run.other_ranks.get(index)
                    cause: Cause = "shape" if actual.shape != eager.shape else "divergence"
                    yield self._fault(cause, name, index, "; ".join(filter(None, findings)))

    def _outputs(self, results: Sequence[Any]) -> Iterator[_Output]:
        for entry in self._reference.entries:
            indices = [index for index, sample in enumerate(self.samples) if sample.entry == entry]
            if not indices:
                continue
            for name in self._expected[indices[0]].values:
                yield self._output(name, {index: results[index][name] for index in indices})

    def _output(self, name: str, actual: _BySample) -> _Output:
        eager = {index: self._expected[index].values[name] for index in actual}
        offsets, computed = {}, []
        for index, value in eager.items():
            sample = self.samples[index]
            is_written = name in self._reference.entries[sample.entry].written
            if is_written and value.is_floating_point() and value.numel() >= _MIN_LARGE_INPUT:
                offsets[index] = _changed_offsets(sample.inputs[name], value, actual[index])
                eager[index], actual[index] = (_elements_at(x, offsets[index]) for x in (value, actual[index]))
            computed.append(eager[index] if index in offsets else self._computed_part(index, name))
        tolerance = default_tolerance(computed)
        return _Output(name=name, actual=actual, eager=eager, default_tolerance=tolerance, offsets=offsets)

    def _computed_part(self, index: int, name: str) -> Any:
        """Return eager's value of an output, or the elements that it changed in an input. The rest have no error."""
        sample, value = self.samples[index], self._expected[index].values[name]
        if name not in self._reference.entries[sample.entry].written:
            return value
        return value[differing(as_array(value), as_array(sample.inputs[name]))]

    def _compare_norms(self, output: _Output, comparison: ComparisonResult) -> Fault | None:
        """Hold an output's relative error as a whole to the error bound, and add its errors to the comparison."""
        bound = self._tolerance.error_bound or 0.0
        for index, expected in output.eager.items():
            relative = relative_error(output.actual[index], expected)
            difference = output.default_tolerance.compare(output.actual[index], expected)
            comparison.max_error = max(comparison.max_error, difference.max_error)
            comparison.relative_error = max(comparison.relative_error or 0.0, relative)
            if relative > bound:
                problem = f"the relative error is {relative:.3g}, above {bound:g}"
                return self._export_fault(output, [index]) or self._fault("quantisation", output.name, index, problem)
        return None

    def _compare_elements(self, output: _Output, comparison: ComparisonResult) -> Fault | None:
        """Hold every element of an output to the tolerance, and add its errors to the comparison."""
        requested = ElementTolerance(
            rtol=output.default_tolerance.rtol if self._tolerance.rtol is None else self._tolerance.rtol,
            atol=output.default_tolerance.atol if self._tolerance.atol is None else self._tolerance.atol,
        )
        differences = {index: requested.compare(output.actual[index], value) for index, value in output.eager.items()}
        problems = {index: difference.problem for index, difference in differences.items() if difference.problem}
        fault = None
        if problems:
            fault = self._export_fault(output, list(problems)) or self._explain(output, requested, problems, comparison)
        for index, difference in differences.items():
            if index not in comparison.undetermined:
                comparison.max_error = max(comparison.max_error, difference.max_error)
        return fault

    def _export_fault(self, output: _Output, indices: Sequence[int]) -> Fault | None:
        """Return a fault if the exported program itself differs from eager on these samples.

        Eager may call other kernels than its program does, so between those two, too, rounding is no fault.
        """
        tolerance = output.default_tolerance
        exported = output.values_in(self._exported_run)
        for index in indices:
            result = self._exported_run.outcomes[index]
            if isinstance(result, str):
                return self._fault("export", output.name, index, f"the exported program fails with {result}")
            problem = tolerance.compare(result[output.name], output.eager[index]).problem
            if problem and self._error_ratio(output, output.eager, exported, tolerance, [index]) > _DIVERGENCE_FACTOR:
                return self._fault("export", output.name, index, f"in the exported program, {problem}")
        return None

    def _explain(
        self, output: _Output, requested: ElementTolerance, problems: dict[int, str], comparison: ComparisonResult
    ) -> Fault | None:
        """Return why an output is outside the tolerance on the samples in `problems`, or None if it is right anyway."""
        default = output.default_tolerance
        tolerance = default
        if default.rtol:  # Integers have no tolerance, and cannot be given one.
            tolerance = ElementTolerance(rtol=max(requested.rtol, default.rtol), atol=max(requested.atol, default.atol))
        indices = list(output.eager)
        if self._ratio_to_eager(output, tolerance, indices) > ROUNDING_FACTOR:
            for index, tie in self._explained_by_ties(output, tolerance, list(problems)):
                if self.samples[index].origin != "synthetic":
                    return self._fault("tie", output.name, index, f"{problems[index]}; the cause is a tie in {tie}")
                comparison.undetermined[index] = f"{self.samples[index]}, which hold a tie in {tie}"
                indices.remove(index)
        missed = {index: problems[index] for index in indices if index in problems}
        if not missed:
            return None

        baseline = self._baseline(output, tolerance, indices)
        ratio = self._error_ratio(output, output.actual, baseline, tolerance, indices)
        if ratio > ROUNDING_FACTOR:
            return self._too_far_fault(output, tolerance, missed, ratio)
        index, problem = next(iter(missed.items()))
        noise = self._relative_error_from_float64(output, indices)
        if noise > _MOSTLY_NOISE:
            evidence = f"eager too is far from a run in float64, and the relative error against that is {noise:.2g}"
            return self._fault("unstable", output.name, index, f"{problem}; {evidence}")
        if requested.rtol < default.rtol or requested.atol < default.atol:
            return self._fault("rounding", output.name, index, problem)
        comparison.rounding.append(self._rounding(output, baseline, list(missed)))
        return None

    def _too_far_fault(
        self, output: _Output, tolerance: ElementTolerance, missed: dict[int, str], ratio: float
    ) -> Fault:
        """Return the fault of an output with `ratio` times eager's error, on the first sample that shows it."""
        too_far = (index for index in missed if self._ratio_to_eager(output, tolerance, [index]) > ROUNDING_FACTOR)
        index = next(too_far, next(iter(missed)))
        if other_rank := self._exported_run.other_ranks.get(index):
            return self._fault("shape", output.name, index, f"{missed[index]}; {other_rank}")
        cause: Cause = "divergence" if ratio > _DIVERGENCE_FACTOR else "rounding"
        return self._fault(cause, output.name, index, f"{missed[index]}; {self._evidence(ratio, index)}")

    def _evidence(self, ratio: float, index: int) -> str:
        """Return what the run in float64 says about a refused result."""
        float64_result = self._float64_run.outcomes[index]
        if isinstance(float64_result, str):
            return f"the model cannot be run in float64 to see which is nearer ({float64_result})"
        if ratio > _DIVERGENCE_FACTOR:
            tie = self._ties.get(index)
            doubt = f", though the build may have broken several ties in {tie} its own way" if tie else ""
            return f"a run in float64 bears eager out{doubt}"
        return f"it is {ratio:.1f} times as far from a run in float64 as eager, and {ROUNDING_FACTOR} is the limit"

    def _error_ratio(
        self,
        output: _Output,
        values: _BySample,
        baseline: _BySample,
        tolerance: ElementTolerance,
        indices: Sequence[int],
    ) -> float:
        """Return how many times as far from the result in float64 some values are as a baseline."""
        if not set(indices) <= baseline.keys():
            return np.inf
        # Where there is no result in float64, the baseline counts as exact and so excuses nothing.
        exact = baseline | output.values_in(self._float64_run)
        return times_as_far(
            [values[index] for index in indices],
            [baseline[index] for index in indices],
            [exact[index] for index in indices],
            tolerance,
        )

    def _ratio_to_eager(self, output: _Output, tolerance: ElementTolerance, indices: Sequence[int]) -> float:
        """Return how many times as far from the result in float64 the runtime is as eager."""
        return self._error_ratio(output, output.actual, output.eager, tolerance, indices)

    def _baseline(self, output: _Output, tolerance: ElementTolerance, indices: Sequence[int]) -> _BySample:
        """Return eager's values, or those of another rounding if only that has errors of the runtime's size."""
        # At a tie another rounding changes the result outright, which would excuse any error.
        if self._ratio_to_eager(output, tolerance, indices) <= ROUNDING_FACTOR or self._ties:
            return output.eager
        if set(indices) <= output.values_in(self._float64_run).keys():
            for seed in range(_MAX_OTHER_ROUNDINGS):
                values = output.values_in(self._run_with_other_rounding(seed))
                if self._error_ratio(output, output.actual, values, tolerance, indices) <= ROUNDING_FACTOR:
                    return values
        return output.eager

    def _explained_by_ties(
        self, output: _Output, tolerance: ElementTolerance, indices: Sequence[int]
    ) -> Iterator[tuple[int, str]]:
        """Yield the samples, with their tie, on which every element is eager's or that of a tie broken another way."""
        alternatives = [output.eager, *map(output.values_in, self._nudged_runs)]
        for index in indices:
            actual = output.actual[index]
            errors = [tolerance.units(actual, values[index]) for values in alternatives if index in values]
            tied = [earlier for earlier in self._ties if earlier <= index]  # An earlier tie may live on in the state.
            if tied and (np.min(errors, axis=0) <= 1).all():
                yield index, self._ties[max(tied)]

    def _relative_error_from_float64(self, output: _Output, indices: Sequence[int]) -> float:
        def joined(values: _BySample) -> Any:
            return np.concatenate([as_array(values[index]).ravel() for index in indices])

        actual = joined(output.actual)
        exact = joined(output.eager | output.values_in(self._float64_run))
        finite = np.isfinite(actual) & np.isfinite(exact)
        return relative_error(actual[finite], exact[finite].astype(actual.dtype))

    def _rounding(self, output: _Output, baseline: _BySample, indices: Sequence[int]) -> Rounding:
        """Return the record of an output that is outside the tolerance, and as near to float64 as the baseline."""
        exact = output.eager | output.values_in(self._float64_run)

        def largest_error(values: _BySample) -> float:
            with np.errstate(all="ignore"):
                # The factor makes floats of booleans and integers, which could not be subtracted or might wrap.
                errors = [np.abs(as_array(values[index]) - as_array(exact[index]) * 1.0) for index in indices]
            return max(float(np.max(error, initial=0.0, where=np.isfinite(error))) for error in errors)

        return Rounding(
            entry=self.samples[indices[0]].entry,
            output=output.name,
            float64_error=largest_error(output.actual),
            eager_float64_error=largest_error(baseline),
            factor=ROUNDING_FACTOR,
        )
