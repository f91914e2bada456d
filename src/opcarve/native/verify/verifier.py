"""The stage that verifies: it runs the test cases on every CPU of a build that can run here, and compares results."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import attrgetter
from pathlib import Path

from opcarve.capture.eager.runs import clone_tensors
from opcarve.common.progress import tracked
from opcarve.common.records.build import Quality, Verification
from opcarve.common.scratch import Scratch
from opcarve.errors import InputError
from opcarve.native.emit.build import GeneratedSources
from opcarve.native.kernels.formats import PRECISIONS
from opcarve.native.toolchain.targets import X86_LEVELS
from opcarve.native.verify.cases import TestCases
from opcarve.native.verify.divergence import first_divergence
from opcarve.native.verify.machines import Coverage, find_coverage, host_build, host_cpu
from opcarve.native.verify.quantised import QuantisedChecks, RunSamples
from opcarve.native.verify.remedies import refusal, remedy_for
from opcarve.native.verify.replay import Exchange, microcontroller_replayer, replay, replayer, through_pipes
from opcarve.native.verify.stored_calls import calls_to_store
from opcarve.reference.comparison import Comparator, ComparisonResult, Fault
from opcarve.reference.eager import RunResult
from opcarve.reference.samples import Sample
from opcarve.reference.sizes import Lengths
from opcarve.reference.tolerance import Tolerance
from opcarve.runtime import Network, load
from opcarve.runtime.answers import StoredCall

log = logging.getLogger(__name__)

_OpenObservable = Callable[[], AbstractContextManager[Network]]
"""Opens a form of the build whose steps can be observed."""


@dataclass(frozen=True)
class Verified:
    """A Verified holds the report on a build that passed, and the calls that it keeps for `opcarve verify`."""

    verification: Verification
    stored_calls: list[StoredCall]


def verify(sources: GeneratedSources, cases: TestCases, folder: Path) -> Verified:
    """Verify the compiled build in `folder`, with the extension's own check if any, or raise VerificationError."""
    log.info("verifying against eager PyTorch")
    verifier = Verifier(sources=sources, cases=cases, folder=folder)
    verification = verifier.run()
    if verification.ok is False:
        raise refusal(verification)
    if further_check := sources.settings.extension.verify:
        with verifier.loadable_folder() as loadable:
            verification = further_check(loadable, verification)
    return Verified(verification, calls_to_store(cases.seeded, verifier.seeded_results))


@dataclass(frozen=True, kw_only=True)
class Verifier:
    """A Verifier compares one compiled build with eager PyTorch."""

    sources: GeneratedSources
    cases: TestCases
    folder: Path
    seeded_results: list[list[RunResult]] = field(default_factory=list)
    """The build's results for the seeded calls, on each CPU that has passed."""

    @cached_property
    def _tolerance(self) -> Tolerance:
        asked = self.sources.settings.tolerance
        if self.sources.arrived_quantised and asked == Tolerance():  # The last bit can move a value by a whole code.
            return Tolerance(error_bound=PRECISIONS["int8"].error_bound)
        return asked

    @cached_property
    def _bounds_synthetic(self) -> bool:
        """Whether the error bound holds on synthetic inputs too. The kernels are checked on them either way."""
        settings = self.sources.settings
        if self.sources.has_calibrated_ranges:  # They hold for inputs like the samples, and clip others.
            return False
        # Synthetic calls leave a KV cache as no real input could, such as with thousands of positions never written.
        drives_state = settings.extension.drives_entries and settings.samples and self.sources.tables.buffers("state")
        return not (drives_state and settings.arithmetic.is_quantised)

    @cached_property
    def _coverage(self) -> Coverage:
        return find_coverage(self.sources)

    @cached_property
    def _comparators(self) -> list[Comparator]:
        """One comparator for each sequence of test cases."""
        synthetic, *given = self.cases.sequences
        on_synthetic = self._tolerance if self._bounds_synthetic else Tolerance(error_bound=math.inf)
        first = Comparator(self.cases.reference, synthetic, on_synthetic)
        return [first, *(Comparator(self.cases.reference, expected, self._tolerance) for expected in given)]

    @cached_property
    def _quantised(self) -> QuantisedChecks | None:
        is_quantised = self.sources.settings.arithmetic.is_quantised or self.sources.arrived_quantised
        return QuantisedChecks(self.sources, self.cases) if is_quantised else None

    def run(self) -> Verification:
        """Verify every CPU that can run here. If none can, a host build is checked instead, and `ok` is None."""
        coverage = self._coverage
        if not coverage.cpus:
            log.warning("%s; checking the same sources compiled for %s", coverage.unverified, host_cpu())
            with self._host_build() as network:
                result = self.verify_loaded(network)
            return replace(result, ok=None if result.ok else False, unverified=coverage.unverified)
        emulator = coverage.emulator and Path(coverage.emulator).name
        results = []
        for result in self._results_by_cpu():
            if not result.ok:
                return replace(result, emulator=emulator)
            results.append(result)
        relative_errors = [result.relative_error for result in results if result.relative_error is not None]
        return replace(
            max(results, key=lambda result: (len(result.rounding), result.max_error)),
            max_error=max(result.max_error for result in results),
            relative_error=max(relative_errors, default=None),
            cpu=",".join(coverage.cpus),
            emulator=emulator,
            unverified=coverage.unverified,
        )

    @contextmanager
    def loadable_folder(self) -> Iterator[Path]:
        """Yield the build's folder if this process can load it, or else that of a host build."""
        if self._coverage.cpus and not self._coverage.emulator:
            yield self.folder
        else:
            with self._host_build() as network:
                yield network.folder

    def _host_build(self) -> AbstractContextManager[Network]:
        return host_build(self.sources, self.folder)

    def _results_by_cpu(self) -> Iterator[Verification]:
        cpus, emulator, target = self._coverage.cpus, self._coverage.emulator, self.sources.settings.target
        if emulator:
            log.info("running the samples under %s", Path(emulator).name)
        else:
            for cpu in cpus:
                with load(self.folder, cpu=cpu if cpu in X86_LEVELS else None) as network:
                    yield replace(self.verify_loaded(network), cpu=cpu)
        if emulator and target.microcontroller:
            with microcontroller_replayer(self.folder, self.sources, emulator) as exchange:
                yield self._verify_replayed(exchange, cpus[0])
        elif emulator or target.static:  # A static runner has another C library's mathematics.
            with replayer(self.folder, self.sources) as program:
                command = [emulator, *program] if emulator else [*program]
                for cpu in cpus:
                    isa_level = cpu.removeprefix("x86-64-v") if cpu in X86_LEVELS else "0"
                    yield self._verify_replayed(partial(through_pipes, [*command, isa_level]), cpu)

    def verify_loaded(self, network: Network) -> Verification:
        """Verify a form of the build that is open in this process."""

        def run(samples: Sequence[Sample]) -> Iterator[RunResult]:
            network.reset()
            scratch = Scratch()
            for sample in tracked("running the build on", samples, "samples"):
                inputs = clone_tensors(sample.inputs)
                try:
                    outputs = network.entries[sample.entry].run(inputs)
                except InputError as error:
                    yield str(error)
                else:
                    yield scratch.spill_all(inputs | outputs)

        return self._verify(run, lambda: nullcontext(network), network.cpu, network)

    def _verify_replayed(self, exchange: Exchange, cpu: str) -> Verification:
        def run(samples: Sequence[Sample]) -> Iterator[RunResult]:
            return replay(exchange, self.sources.signatures, [(sample.entry, sample.inputs) for sample in samples])

        # Steps can be observed only in this process, where a fault that is not the target's own shows too.
        return self._verify(run, self._host_build, cpu)

    def _verify(
        self, run: RunSamples, observable: _OpenObservable, cpu: str, network: Network | None = None
    ) -> Verification:
        """Verify one CPU's code. `network` is what `run` runs, if that is in this process."""
        if self._quantised is None:
            return self._against_eager(run, observable, cpu)
        kernels = self._quantised.check_kernels(run, network)
        if fault := kernels.fault:
            lengths = self._lengths(self._quantised.samples[fault.sample_index])
            return Verification(
                ok=False,
                samples=fault.sample_index + 1,
                max_error=kernels.max_error,
                rtol=None,
                atol=None,
                error_bound=self._tolerance.error_bound,
                kernel_error=kernels.max_error,
                cpu=cpu,
                problem=fault.problem,
                cause=fault.cause,
                remedy=remedy_for(fault.cause, lengths, is_quantised=True),
            )
        return replace(self._against_eager(run, observable, cpu), kernel_error=kernels.max_error)

    def _lengths(self, sample: Sample) -> Lengths:
        return self.cases.ranges[sample.entry].lengths_of(sample.inputs)

    def _against_eager(self, run: RunSamples, observable: _OpenObservable, cpu: str) -> Verification:
        """Run and compare each sequence of test cases, up to the first that fails."""
        comparisons: list[ComparisonResult] = []
        compared: list[Sample] = []
        quality: dict[tuple[str, str], Quality] = {}
        for comparator, expected in zip(self._comparators, self.cases.sequences, strict=True):
            samples = comparator.samples
            actual = list(run(samples))
            comparison = comparator.compare(actual)
            comparisons.append(comparison)
            compared += [sample for index, sample in enumerate(samples) if index not in comparison.undetermined]
            if self._quantised and comparison.relative_error is not None:
                # The user's samples come last, and so prevail.
                figures = self._quantised.quality(expected, actual)
                quality |= {(figure.entry, figure.output): figure for figure in figures}
            if fault := comparison.fault:
                report = self._report(comparisons, compared, tuple(quality.values()), cpu)
                return self._with_cause(report, fault, samples[: fault.sample_index + 1], observable)
        self.seeded_results.append(list(run([call.expected.sample for call in self.cases.seeded])))
        return self._report(comparisons, compared, tuple(quality.values()), cpu)

    def _report(
        self, comparisons: list[ComparisonResult], compared: list[Sample], quality: tuple[Quality, ...], cpu: str
    ) -> Verification:
        bounded = comparisons if self._bounds_synthetic else comparisons[1:]
        relative_errors = [comparison.relative_error for comparison in bounded if comparison.relative_error is not None]
        undetermined = [line for comparison in comparisons for line in comparison.undetermined.values()]
        # Of an output's figures in the two sequences, the larger are kept.
        roundings = [rounding for comparison in comparisons for rounding in comparison.rounding]
        roundings.sort(key=attrgetter("float64_error"))
        return Verification(
            ok=comparisons[-1].fault is None,
            samples=len(compared),
            given_samples=sum(sample.origin == "user" for sample in compared),
            skipped=(*self.cases.skipped, *undetermined),
            max_error=max(comparison.max_error for comparison in comparisons),
            rtol=self._tolerance.rtol,
            atol=self._tolerance.atol,
            relative_error=max(relative_errors, default=None),
            error_bound=self._tolerance.error_bound,
            rounding=tuple({(rounding.entry, rounding.output): rounding for rounding in roundings}.values()),
            notes=self.cases.notes + self.sources.calibration.notes,
            quality=quality,
            cpu=cpu,
        )

    def _with_cause(
        self, report: Verification, fault: Fault, history: list[Sample], observable: _OpenObservable
    ) -> Verification:
        """Add a fault's cause and remedy to a report, and the first wrong kernel where one may be to blame."""
        divergence = None
        if fault.cause in ("divergence", "unstable"):
            with observable() as network:
                divergence = first_divergence(self.sources, network, history, fault.output, self._tolerance.rtol)
        remedy = remedy_for(fault.cause, self._lengths(history[-1]))
        return replace(report, problem=fault.problem, cause=fault.cause, divergence=divergence, remedy=remedy)
