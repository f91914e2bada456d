"""Decide how a build can be run on this machine, and verify as much of it as can."""

import dataclasses
import logging
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from operator import attrgetter
from pathlib import Path

from opcarve.capture.eager.runs import clone_tensors
from opcarve.common.records.build import Quality, Verification
from opcarve.errors import InputError
from opcarve.native.emit.folder import GeneratedSources, write_manifest
from opcarve.native.emit.sources import interface_sources, shipped_headers
from opcarve.native.frontend.signature import io_buffers
from opcarve.native.memory.arena import byte_count
from opcarve.native.toolchain import bare_metal as boards
from opcarve.native.toolchain.compilers import Toolchain, find_toolchain
from opcarve.native.toolchain.cpus import runnable_cpus
from opcarve.native.toolchain.targets import HOST, X86_LEVELS
from opcarve.native.verify.cases import TestCases
from opcarve.native.verify.divergence import first_divergence
from opcarve.native.verify.quantised import NarrowJudge
from opcarve.native.verify.remedies import remedy_for
from opcarve.native.verify.replay import Exchange, board_replayer, find_emulator, replay, replayer, through_pipes
from opcarve.reference.comparison import Comparator, ComparisonResult, Fault
from opcarve.reference.eager import RunResult
from opcarve.reference.samples import Sample
from opcarve.reference.sizes import Lengths
from opcarve.reference.tolerance import Tolerance
from opcarve.runtime import Network, load

log = logging.getLogger(__name__)

_NOT_EMULATED = "x86-64-v4"
"""qemu has no AVX-512."""

_Run = Callable[[Sequence[Sample]], Iterator[RunResult]]
"""Runs the build on a sequence of samples, from its first state."""
_Watched = Callable[[], AbstractContextManager[Network]]
"""Opens a form of the build whose steps can be watched."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Verifier:
    written: GeneratedSources
    folder: Path
    toolchain: Toolchain
    tolerance: Tolerance
    questions: TestCases
    bounds_invented: bool = True
    """Whether the error bound holds on invented inputs too. The kernels are judged on them either way."""
    runs: list[list[RunResult]] = dataclasses.field(default_factory=list)
    """The build's outcomes of the seeded calls, on each CPU that has run."""

    def run(self) -> Verification:
        """If none of the build's code can run here, its sources are checked on this machine's CPU, and `ok` is None."""
        cpus, emulator, obstacle = self._reach()
        missed = [cpu for cpu in self.written.cpu.split(",") if cpu not in cpus]
        unverified = obstacle.format(", ".join(missed)) if missed else None
        if not cpus:
            log.warning("%s; checking the same sources compiled for %s", unverified, runnable_cpus()[-1])
            with self._twin() as network:
                result = self.verify_loaded(network)
            return dataclasses.replace(result, ok=None if result.ok else False, unverified=unverified)
        results = []
        for result in self._results(cpus, emulator):
            if not result.ok:
                return dataclasses.replace(result, emulator=emulator and Path(emulator).name)
            results.append(result)
        relative = [each.relative_error for each in results if each.relative_error is not None]
        return dataclasses.replace(
            max(results, key=lambda each: (len(each.rounding), each.max_error)),
            max_error=max(each.max_error for each in results),
            relative_error=max(relative, default=None),
            cpu=",".join(cpus),
            emulator=emulator and Path(emulator).name,
            unverified=unverified,
        )

    @contextmanager
    def runnable_folder(self) -> Iterator[Path]:
        """The build itself if this process can load it, or else its sources compiled for this machine."""
        cpus, emulator, _ = self._reach()
        if cpus and not emulator:
            yield self.folder
        else:
            with self._twin() as network:
                yield network.folder

    def _reach(self) -> tuple[list[str], str | None, str]:
        """The build's CPUs that can run here, the emulator that they need, and what stops the others."""
        target, cpus = self.written.target, self.written.cpu.split(",")
        if target.name == HOST.name:
            runnable = [cpu for cpu in cpus if cpu not in X86_LEVELS or cpu in runnable_cpus()]
            return runnable, None, "this machine cannot run {} code"
        if target.microcontroller and not boards.holds(target.microcontroller, self._bytes_on_board):
            return [], None, f"QEMU's {target.microcontroller.machine} has too little memory to run this {{}} build"
        if emulator := find_emulator(target):
            return [cpu for cpu in cpus if cpu != _NOT_EMULATED], emulator, "qemu cannot run {} code"
        if target.emulators:
            return [], None, f"{target.emulators[0]} is not on PATH"
        return [], None, f"{target.name} code is compiled and not run"

    @property
    def _bytes_on_board(self) -> int:
        ports = (port for each in self.written.entries.values() for port in io_buffers(each).values())
        return self.written.weight_bytes + self.written.memory_bytes + sum(map(byte_count, ports))

    def _results(self, cpus: list[str], emulator: str | None) -> Iterator[Verification]:
        if emulator and self.written.target.microcontroller:
            with board_replayer(self.folder, self.written, self.toolchain, emulator) as exchange:
                log.info("running the samples under %s", Path(emulator).name)
                yield self._verify_replayed(exchange, cpus[0])
            return
        if not emulator:
            for cpu in cpus:
                with load(self.folder, cpu=cpu if cpu in X86_LEVELS else None) as network:
                    yield dataclasses.replace(self.verify_loaded(network), cpu=cpu)
        if emulator or self.written.target.static:  # A static runner has another C library's mathematics.
            with replayer(self.folder, self.written, self.toolchain) as program:
                for cpu in cpus:
                    if emulator:
                        log.info("running the samples under %s", Path(emulator).name)
                    level = cpu[-1] if cpu in X86_LEVELS else "0"
                    yield self._verify_replayed(
                        partial(through_pipes, [*filter(None, [emulator]), *program, level]), cpu
                    )

    def verify_loaded(self, network: Network) -> Verification:
        def run(samples: Sequence[Sample]) -> Iterator[RunResult]:
            network.reset()
            for sample in samples:
                inputs = clone_tensors(sample.inputs)
                try:
                    yield inputs | network.entries[sample.entry].run(inputs)
                except InputError as error:
                    yield str(error)

        return self._verify(run, lambda: nullcontext(network), network.cpu, network)

    def _verify_replayed(self, exchange: Exchange, cpu: str) -> Verification:
        def run(samples: Sequence[Sample]) -> Iterator[RunResult]:
            return replay(exchange, self.written.signatures, [(sample.entry, sample.inputs) for sample in samples])

        # Steps can be watched only in this process, where a fault that is not the target's own shows too.
        return self._verify(run, self._twin, cpu)

    @cached_property
    def _judges(self) -> list[Comparator]:
        oracle, (invented, *given) = self.questions.oracle, self.questions.sequences
        first = self.tolerance if self.bounds_invented else Tolerance(error_bound=math.inf)
        return [
            Comparator(oracle, invented, first),
            *(Comparator(oracle, answers, self.tolerance) for answers in given),
        ]

    @cached_property
    def _narrow(self) -> NarrowJudge | None:
        is_quantised = self.written.arithmetic.is_quantised or self.written.arrived_quantised
        return NarrowJudge(self.written, self.questions) if is_quantised else None

    def _verify(self, run: _Run, watched: _Watched, cpu: str, network: Network | None = None) -> Verification:
        """`network` is what `run` runs, if that is in this process."""
        if self._narrow is None:
            return self._against_eager(run, watched, cpu)
        kernels = self._narrow.judge_kernels(run, network)
        if fault := kernels.fault:
            lengths = self._lengths(self._narrow.samples[fault.sample_index])
            return Verification(
                ok=False,
                samples=fault.sample_index + 1,
                max_error=kernels.max_error,
                rtol=None,
                atol=None,
                error_bound=self.tolerance.error_bound,
                kernel_error=kernels.max_error,
                cpu=cpu,
                problem=fault.problem,
                cause=fault.cause,
                remedy=remedy_for(fault.cause, lengths, narrow=True),
            )
        return dataclasses.replace(self._against_eager(run, watched, cpu), kernel_error=kernels.max_error)

    def _lengths(self, sample: Sample) -> Lengths:
        return self.questions.ranges[sample.entry].lengths_of(sample.inputs)

    def _against_eager(self, run: _Run, watched: _Watched, cpu: str) -> Verification:
        judgements: list[ComparisonResult] = []
        compared: list[Sample] = []
        quality: dict[tuple[str, str], Quality] = {}
        for judge, answers in zip(self._judges, self.questions.sequences, strict=True):
            outcomes = list(run(judge.samples))
            judgements.append(judgement := judge.compare(outcomes))
            compared += [sample for place, sample in enumerate(judge.samples) if place not in judgement.undetermined]
            if self._narrow and judgement.relative_error is not None:
                # The user's samples come last, and so prevail.
                quality |= {(each.entry, each.output): each for each in self._narrow.quality(answers, outcomes)}
            if judgement.fault:
                break
        bounded = judgements if self.bounds_invented else judgements[1:]
        relative = [each.relative_error for each in bounded if each.relative_error is not None]
        # Of an output's figures in the two sequences, the larger are kept.
        rounding = sorted((found for each in judgements for found in each.rounding), key=attrgetter("float64_error"))
        result = Verification(
            ok=judgement.fault is None,
            samples=len(compared),
            given_samples=sum(sample.origin == "user" for sample in compared),
            skipped=(*self.questions.skipped, *(line for each in judgements for line in each.undetermined.values())),
            max_error=max(each.max_error for each in judgements),
            rtol=self.tolerance.rtol,
            atol=self.tolerance.atol,
            relative_error=max(relative, default=None),
            error_bound=self.tolerance.error_bound,
            rounding=tuple({(each.entry, each.output): each for each in rounding}.values()),
            notes=self.questions.notes,
            quality=tuple(quality.values()),
            cpu=cpu,
        )
        if fault := judgement.fault:
            return self._explained(result, fault, judge.samples[: fault.sample_index + 1], watched)
        self.runs.append(list(run([call.answer.sample for call in self.questions.seeded])))
        return result

    def _explained(self, result: Verification, fault: Fault, history: list[Sample], watched: _Watched) -> Verification:
        cause, divergence = fault.cause, None
        lengths = self._lengths(history[-1])
        if cause in ("divergence", "unstable"):
            with watched() as network:
                divergence = first_divergence(self.written, network, history, fault.output, self.tolerance.rtol)
        remedy = remedy_for(cause, lengths)
        return dataclasses.replace(result, problem=fault.problem, cause=cause, divergence=divergence, remedy=remedy)

    @contextmanager
    def _twin(self) -> Iterator[Network]:
        """The same kernels' sources, compiled for the best CPU that this machine has."""
        twin = dataclasses.replace(self.written, target=HOST, cpu=runnable_cpus()[-1])
        weights = self.folder / f"{twin.name}.weights"
        with tempfile.TemporaryDirectory(dir=self.folder.parent) as spare:
            built = shutil.ignore_patterns(weights.name, *self.written.target.products(twin.name))
            folder = shutil.copytree(self.folder, Path(spare, "build"), ignore=built)
            (folder / weights.name).symlink_to(weights)
            texts = interface_sources(
                twin.name, twin.signatures, twin.cpu, HOST, twin.memory_bytes, twin.entries.values(), twin.addition
            )
            # A board's build has none of the host's runtime.
            missing = {
                file: text
                for file, text in shipped_headers(texts.values(), twin.addition).items()
                if not (folder / file).exists()
            }
            for file, text in (texts | missing).items():
                (folder / file).write_text(text, encoding="utf-8")
            find_toolchain().compile(folder, twin.name, twin.cpu, library_only=True)
            write_manifest(folder, twin)
            with load(folder) as network:
                yield network
