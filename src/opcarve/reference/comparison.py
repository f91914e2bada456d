"""Hold a runtime's outcomes against eager's answers, and tell rounding from a fault.

An output within its tolerance is right. For one outside it, these are asked in turn, and the first "yes" decides:

1. Does eager differ from its own exported program? Then no runtime that starts from the program can match it.
2. Is the runtime about as near to the float64 result as eager is? Then both only round, and it is right, unless
   rounding has left nothing of the result to compare.
3. Does it give what the model gives when a tie is broken the other way? Then the answer is not determined.
4. Is it about as near as eager is when its sums round another way? Where a model magnifies the rounding of a few
   values, eager's own error is one draw from a wide spread, and may be small by luck. Then it is right, as in 2.

What is left is a divergence.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from opcarve.common.compare import as_array, compare
from opcarve.common.records.build import Cause, Rounding
from opcarve.reference.eager import EagerReference, ReferenceResult, RunResult
from opcarve.reference.exported_run import ExportedRun
from opcarve.reference.samples import Sample
from opcarve.reference.tolerance import (
    ROUNDING_FACTOR,
    ElementTolerance,
    Tolerance,
    default_tolerance,
    relative_error,
    times_as_far,
)

_STILL_ROUNDING = 4 * ROUNDING_FACTOR
"""Up to this many times eager's error, a refused answer is put down to rounding and not to a wrong kernel."""
_OTHER_ROUNDINGS = 8
"""The most runs with other roundings. Each makes it a few times less likely that all of eager's draws are lucky."""
_MOSTLY_NOISE = 0.5
"""Where rounding takes a result this far from float64's, as a share of its length, any answer would be as near."""


@dataclass(frozen=True, kw_only=True)
class Fault:
    cause: Cause
    sample_index: int
    """Of the sample, in its sequence."""
    output: str = ""
    """Empty if the runtime gave none."""
    problem: str


@dataclass(kw_only=True)
class ComparisonResult:
    fault: Fault | None = None
    max_error: float = 0.0
    relative_error: float | None = None
    rounding: list[Rounding] = field(default_factory=list)
    """The outputs that are outside the tolerance and right all the same."""
    undetermined: dict[int, str] = field(default_factory=dict)
    """By place, the invented samples that hold a tie and so prove nothing."""


@dataclass(frozen=True, kw_only=True)
class _Output:
    """One output of one entry, on all of that entry's samples. Each mapping is by the sample's place."""

    name: str
    actual: dict[int, Any]
    eager: dict[int, Any]
    band: ElementTolerance

    def within(self, run: ExportedRun) -> dict[int, Any]:
        """Its values in another run, wherever that gave one of the right shape."""
        found = {place: each[self.name] for place in self.eager if isinstance(each := run.outcomes[place], dict)}
        return {place: value for place, value in found.items() if np.shape(value) == np.shape(self.eager[place])}


def _rounded_otherwise(oracle: EagerReference, samples: Sequence[Sample], seed: int) -> ExportedRun:
    return ExportedRun(oracle, samples, seed=seed)


class Comparator:
    """Judges any number of runtimes on one sequence of answers. Second opinions are sought once, and only at need."""

    def __init__(self, oracle: EagerReference, answers: Sequence[ReferenceResult], tolerance: Tolerance) -> None:
        self._oracle, self._answers, self._tolerance = oracle, answers, tolerance
        self.samples = [answer.sample for answer in answers]
        self._rounded_otherwise = cache(partial(_rounded_otherwise, oracle, self.samples))

    @cached_property
    def _exported(self) -> ExportedRun:
        return ExportedRun(self._oracle, self.samples)

    @cached_property
    def _exact(self) -> ExportedRun:
        return ExportedRun(self._oracle, self.samples, in_float64=True)

    @cached_property
    def _nudged(self) -> list[ExportedRun]:
        return [ExportedRun(self._oracle, self.samples, in_float64=True, nudge=nudge) for nudge in (1, -1)]

    @cached_property
    def _ties_met(self) -> dict[int, str]:
        """By place, the call that met a tie."""
        return self._nudged[1].ties | self._nudged[0].ties

    def compare(self, outcomes: Sequence[RunResult]) -> ComparisonResult:
        if fault := next(self._misfits(outcomes), None):
            return ComparisonResult(fault=fault, max_error=np.inf)
        judgement = ComparisonResult()
        judge_output = self._by_element if self._tolerance.error_bound is None else self._as_a_whole
        faults = [fault for output in self._outputs(outcomes) if (fault := judge_output(output, judgement))]
        judgement.fault = min(faults, key=lambda fault: fault.sample_index, default=None)
        return judgement

    def _misfits(self, outcomes: Sequence[RunResult]) -> Iterator[Fault]:
        """The outcomes that cannot be compared element by element."""
        for place, (answer, outcome) in enumerate(zip(self._answers, outcomes, strict=True)):
            if isinstance(outcome, str):
                yield Fault(cause="failure", sample_index=place, problem=f"it fails on {answer.sample}: {outcome}")
                continue
            for name, expected in answer.values.items():
                got, want = as_array(outcome[name]), as_array(expected)
                if (got.shape, got.dtype) != (want.shape, want.dtype):
                    findings = compare(got, want).problem, self._exported.other_ranks.get(place)
                    cause: Cause = "shape" if got.shape != want.shape else "divergence"
                    yield self._fault(cause, name, place, "; ".join(filter(None, findings)))

    def _outputs(self, outcomes: Sequence[Any]) -> Iterator[_Output]:
        for entry in self._oracle.entries:
            places = [place for place, sample in enumerate(self.samples) if sample.entry == entry]
            for name in self._answers[places[0]].values if places else ():
                eager = {place: self._answers[place].values[name] for place in places}
                actual = {place: outcomes[place][name] for place in places}
                yield _Output(name=name, actual=actual, eager=eager, band=default_tolerance(list(eager.values())))

    def _fault(self, cause: Cause, name: str, place: int, problem: str) -> Fault:
        return Fault(
            cause=cause, sample_index=place, output=name, problem=f"{name} on {self.samples[place]}: {problem}"
        )

    def _as_a_whole(self, output: _Output, judgement: ComparisonResult) -> Fault | None:
        bound = self._tolerance.error_bound or 0.0
        for place, expected in output.eager.items():
            relative = relative_error(output.actual[place], expected)
            judgement.max_error = max(judgement.max_error, compare(output.actual[place], expected).max_error)
            judgement.relative_error = max(judgement.relative_error or 0.0, relative)
            if relative > bound:
                problem = f"the relative error is {relative:.3g}, above {bound:g}"
                return self._export_fault(output, [place]) or self._fault("quantisation", output.name, place, problem)
        return None

    def _by_element(self, output: _Output, judgement: ComparisonResult) -> Fault | None:
        default, tolerance = output.band, self._tolerance
        asked = ElementTolerance(
            rtol=default.rtol if tolerance.rtol is None else tolerance.rtol,
            atol=default.atol if tolerance.atol is None else tolerance.atol,
        )
        found = {place: asked.compare(output.actual[place], expected) for place, expected in output.eager.items()}
        problems = {place: each.problem for place, each in found.items() if each.problem}
        fault = self._export_fault(output, list(problems)) or self._miss(output, asked, problems, judgement)
        errors = [each.max_error for place, each in found.items() if place not in judgement.undetermined]
        judgement.max_error = max([judgement.max_error, *errors])
        return fault

    def _miss(
        self, output: _Output, asked: ElementTolerance, problems: dict[int, str], judgement: ComparisonResult
    ) -> Fault | None:
        """Why an output is outside the tolerance at the places of `problems`, or None if it is right all the same."""
        name, default, places = output.name, output.band, list(output.eager)
        band = (
            ElementTolerance(rtol=max(asked.rtol, default.rtol), atol=max(asked.atol, default.atol))
            if default.rtol
            else default
        )
        if problems and self._excess(output, band, places) > ROUNDING_FACTOR:
            for place, tie in self._ties(output, band, list(problems)):
                if self.samples[place].origin != "synthetic":
                    return self._fault("tie", name, place, f"{problems[place]}; the cause is a tie in {tie}")
                judgement.undetermined[place] = f"{self.samples[place]}, which hold a tie in {tie}"
                places.remove(place)
        if not (missed := [place for place in places if place in problems]):
            return None
        baseline = self._baseline(output, band, places)
        if (excess := self._times_as_far(output, output.actual, baseline, band, places)) > ROUNDING_FACTOR:
            place = next((each for each in missed if self._excess(output, band, [each]) > ROUNDING_FACTOR), missed[0])
            if other_rank := self._exported.other_ranks.get(place):
                return self._fault("shape", name, place, f"{problems[place]}; {other_rank}")
            cause: Cause = "divergence" if excess > _STILL_ROUNDING else "rounding"
            return self._fault(cause, name, place, f"{problems[place]}; {self._evidence(excess, place)}")
        if (share := self._share_of_noise(output, places)) > _MOSTLY_NOISE:
            evidence = f"eager too is far from a run in float64, and the relative error against that is {share:.2g}"
            return self._fault("unstable", name, missed[0], f"{problems[missed[0]]}; {evidence}")
        if asked.rtol < default.rtol or asked.atol < default.atol:
            return self._fault("rounding", name, missed[0], problems[missed[0]])
        judgement.rounding.append(self._rounding(output, baseline, missed))
        return None

    def _share_of_noise(self, output: _Output, places: Sequence[int]) -> float:
        exact = output.eager | output.within(self._exact)
        got, want = (np.concatenate([as_array(each[at]).ravel() for at in places]) for each in (output.actual, exact))
        finite = np.isfinite(got) & np.isfinite(want)
        return relative_error(got[finite], want[finite].astype(got.dtype))

    def _evidence(self, excess: float, place: int) -> str:
        if isinstance(exact := self._exact.outcomes[place], str):
            return f"the model cannot be run in float64 to see which is nearer ({exact})"
        if excess > _STILL_ROUNDING:
            tie = self._ties_met.get(place)
            doubt = f", though the build may have broken several ties in {tie} its own way" if tie else ""
            return f"a run in float64 bears eager out{doubt}"
        return f"it is {excess:.1f} times as far from a run in float64 as eager, and {ROUNDING_FACTOR} is the limit"

    def _export_fault(self, output: _Output, places: Sequence[int]) -> Fault | None:
        """Eager may call other kernels than its program does, so between the two, too, rounding is no fault."""
        for place in places:
            band, exported = output.band, output.within(self._exported)
            if isinstance(outcome := self._exported.outcomes[place], str):
                return self._fault("export", output.name, place, f"the exported program fails with {outcome}")
            problem = band.compare(outcome[output.name], output.eager[place]).problem
            if problem and self._times_as_far(output, output.eager, exported, band, [place]) > _STILL_ROUNDING:
                return self._fault("export", output.name, place, f"in the exported program, {problem}")
        return None

    def _times_as_far(
        self,
        output: _Output,
        actual: dict[int, Any],
        baseline: dict[int, Any],
        band: ElementTolerance,
        places: Sequence[int],
    ) -> float:
        exact = output.within(self._exact)
        if not set(places) <= baseline.keys():
            return np.inf
        # Where there is no result in float64, the baseline counts as exact and so excuses nothing.
        ours, theirs, truth = ([values[place] for place in places] for values in (actual, baseline, baseline | exact))
        return times_as_far(ours, theirs, truth, band)

    def _excess(self, output: _Output, band: ElementTolerance, places: Sequence[int]) -> float:
        """How many times as far from the result in float64 the runtime is as eager."""
        return self._times_as_far(output, output.actual, output.eager, band, places)

    def _baseline(self, output: _Output, band: ElementTolerance, places: Sequence[int]) -> dict[int, Any]:
        """Eager's values, or those of another rounding if only that has errors of the runtime's size."""
        # At a tie another rounding changes the answer outright, which would excuse any error.
        if self._excess(output, band, places) <= ROUNDING_FACTOR or self._ties_met:
            return output.eager
        others = (output.within(self._rounded_otherwise(seed)) for seed in range(_OTHER_ROUNDINGS))
        near = (
            values
            for values in others
            if self._times_as_far(output, output.actual, values, band, places) <= ROUNDING_FACTOR
        )
        return next(near, output.eager) if set(places) <= output.within(self._exact).keys() else output.eager

    def _ties(self, output: _Output, band: ElementTolerance, places: Sequence[int]) -> Iterator[tuple[int, str]]:
        """The places at which every element is as eager has it, or as it is with ties broken another way."""
        ties = self._ties_met
        alternatives = [output.eager, *map(output.within, self._nudged)]
        for place in places:
            units = [band.units(output.actual[place], each[place]) for each in alternatives if place in each]
            met = [each for each in ties if each <= place]  # An earlier tie may live on in the state.
            if met and (np.min(units, axis=0) <= 1).all():
                yield place, ties[max(met)]

    def _rounding(self, output: _Output, baseline: dict[int, Any], places: Sequence[int]) -> Rounding:
        exact = output.eager | output.within(self._exact)

        def largest_error(values: dict[int, Any]) -> float:
            with np.errstate(all="ignore"):
                errors = [np.abs(as_array(values[place]) - as_array(exact[place]) * 1.0) for place in places]
            return max(float(np.max(each, initial=0.0, where=np.isfinite(each))) for each in errors)

        return Rounding(
            entry=self.samples[places[0]].entry,
            output=output.name,
            float64_error=largest_error(output.actual),
            eager_float64_error=largest_error(baseline),
            factor=ROUNDING_FACTOR,
        )
