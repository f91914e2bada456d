"""Decide how a build can be run on this machine, and verify as much of it as can."""

import dataclasses
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from opcarve.capture.model import Captured
from opcarve.native.emit.folder import Written, write_manifest
from opcarve.native.emit.sources import interface_sources
from opcarve.native.frontend.lower import Lowered
from opcarve.native.toolchain.compilers import Toolchain, find_toolchain, runnable_cpus
from opcarve.native.toolchain.targets import HOST, X86_LEVELS
from opcarve.native.verify.diverge import first_divergence
from opcarve.native.verify.judge import Sample, Tolerance, eager_samples, outcomes_of, verify
from opcarve.native.verify.replay import find_emulator, replay, replayer
from opcarve.records.build import Verification
from opcarve.records.manifest import UNNAMED
from opcarve.runtime import Network, load

log = logging.getLogger(__name__)

_NOT_EMULATED = "x86-64-v4"
"""qemu has no AVX-512."""


@dataclasses.dataclass(frozen=True)
class Trial:
    captured: Captured
    lowered: Lowered
    written: Written
    folder: Path
    toolchain: Toolchain
    tolerance: Tolerance

    def run(self) -> Verification:
        """If none of the build's code can run here, its sources are checked on this machine's CPU, and `ok` is None."""
        samples = eager_samples(self.captured, self.written.signatures[UNNAMED])
        cpus, emulator, obstacle = self._reach()
        missed = [cpu for cpu in self.written.cpu.split(",") if cpu not in cpus]
        unverified = obstacle.format(", ".join(missed)) if missed else None
        if not cpus:
            log.warning("%s; checking the same sources compiled for %s", unverified, runnable_cpus()[-1])
            with self._twin() as network:
                result = self._loaded(network, samples)
            return dataclasses.replace(result, ok=None if result.ok else False, unverified=unverified)
        results = []
        for result in self._results(cpus, emulator, samples):
            if not result.ok:
                return dataclasses.replace(result, emulator=emulator and Path(emulator).name)
            results.append(result)
        relative = [each.relative_error for each in results if each.relative_error is not None]
        return dataclasses.replace(
            max(results, key=lambda each: each.max_error),
            relative_error=max(relative, default=None),
            cpu=",".join(cpus),
            emulator=emulator and Path(emulator).name,
            unverified=unverified,
        )

    def _reach(self) -> tuple[list[str], str | None, str]:
        """The build's CPUs that can run here, the emulator that they need, and what stops the others."""
        target, cpus = self.written.target, self.written.cpu.split(",")
        if target.name == HOST.name:
            runnable = [cpu for cpu in cpus if cpu not in X86_LEVELS or cpu in runnable_cpus()]
            return runnable, None, "this machine cannot run {} code"
        if emulator := find_emulator(target):
            return [cpu for cpu in cpus if cpu != _NOT_EMULATED], emulator, "qemu cannot run {} code"
        if target.emulators:
            return [], None, f"{target.emulators[0]} is not on PATH"
        return [], None, f"{target.name} code is compiled and not run"

    def _results(self, cpus: list[str], emulator: str | None, samples: list[Sample]) -> Iterator[Verification]:
        if not emulator:
            for cpu in cpus:
                with load(self.folder, cpu=cpu if cpu in X86_LEVELS else None) as network:
                    yield self._loaded(network, samples, cpu)
        if emulator or self.written.target.static:  # A static runner has another C library's mathematics.
            with replayer(self.folder, self.written, self.toolchain) as program:
                for cpu in cpus:
                    if emulator:
                        log.info("running %d sets of inputs under %s", len(samples), Path(emulator).name)
                    level = cpu[-1] if cpu in X86_LEVELS else "0"
                    yield self._replayed([*filter(None, [emulator]), *program, level], samples, cpu)

    def _loaded(self, network: Network, samples: list[Sample], cpu: str | None = None) -> Verification:
        result, failed = verify(outcomes_of(network, samples), samples, self.tolerance)
        divergence = None
        if failed and self.tolerance.error_bound is None:
            history = [sample.inputs for sample in samples[: samples.index(failed) + 1]]
            tables, rtol = self.written.tables, self.tolerance.rtol
            divergence = first_divergence(self.captured, self.lowered, tables, network, history, rtol)
        return dataclasses.replace(result, cpu=cpu or network.cpu, divergence=divergence)

    def _replayed(self, command: list[str], samples: list[Sample], cpu: str) -> Verification:
        calls = [(UNNAMED, sample.inputs) for sample in samples]
        result, failed = verify(replay(command, self.written.signatures, calls), samples, self.tolerance)
        if failed:  # Steps can be watched only in this process, where a fault that is not the target's own shows too.
            with self._twin() as network:
                result = dataclasses.replace(result, divergence=self._loaded(network, samples).divergence)
        return dataclasses.replace(result, cpu=cpu)

    @contextmanager
    def _twin(self) -> Iterator[Network]:
        """The same kernels' sources, compiled for the best CPU that this machine has."""
        twin = dataclasses.replace(self.written, target=HOST, cpu=runnable_cpus()[-1])
        weights = self.folder / f"{twin.name}.weights"
        with tempfile.TemporaryDirectory(dir=self.folder.parent) as spare:
            built = shutil.ignore_patterns(weights.name, *self.written.target.products(twin.name))
            folder = shutil.copytree(self.folder, Path(spare, "build"), ignore=built)
            (folder / weights.name).symlink_to(weights)
            for file, text in interface_sources(twin.name, twin.signatures, twin.cpu, HOST, twin.memory_bytes).items():
                (folder / file).write_text(text, encoding="utf-8")
            find_toolchain().compile(folder, twin.name, twin.cpu, library_only=True)
            write_manifest(folder, twin)
            with load(folder) as network:
                yield network
