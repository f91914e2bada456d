"""`bench`: latency, cold start, memory, size and error beside other runtimes."""

import logging
import os
import pickle
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch

from opcarve.api.build import check_precision
from opcarve.benchmarking.artifacts import Artifacts
from opcarve.benchmarking.forked import run_forked
from opcarve.benchmarking.inputs import inputs_of
from opcarve.benchmarking.machine import processor, usable_cores
from opcarve.benchmarking.peer import DEFAULT_PEERS, Settings, installed_peers, peer_named
from opcarve.benchmarking.peers.native import kernel_flops
from opcarve.benchmarking.reference import outputs_and_work
from opcarve.benchmarking.results import measure_runtimes
from opcarve.benchmarking.roofline import RooflineProbe, floor_ms
from opcarve.capture.model import Captured, Model
from opcarve.capture.pipeline import capture
from opcarve.capture.sizes import Dynamic, Shapes
from opcarve.common.files import user_path
from opcarve.common.records.bench import OURS, BenchResult, Work
from opcarve.errors import InputError
from opcarve.native.toolchain.compilers import find_toolchain
from opcarve.native.toolchain.cpus import resolve_cpu, runnable_cpus
from opcarve.runtime.network import MAX_THREADS

log = logging.getLogger(__name__)

ROUNDS = 6
"""With two, three or six runtimes, each then takes every place in the order equally often."""


def check_counts(threads: int, rounds: int = ROUNDS) -> None:
    if not isinstance(threads, int) or not 0 <= threads <= MAX_THREADS:
        raise InputError(f"--threads is {threads!r}; give 1 to {MAX_THREADS}, or 0 for one on each core")
    if not isinstance(rounds, int) or rounds < 1:
        raise InputError(f"--rounds is {rounds!r}; give 1 or more")


def writable_folder(path: str | os.PathLike[str]) -> Path:
    folder = user_path(path).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot keep artifacts in {path}: {error.strerror}; choose another folder") from error
    return folder


class Benchmark:
    """One model, captured and prepared once, to be measured at any number of thread counts. Close it after use.

    `keep` names a folder in which the peers' artifacts outlive it. opcarve's own is always built anew.
    """

    def __init__(
        self,
        model: Model | Captured,
        args: Sequence[Any] | torch.Tensor | None = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        against: str | Sequence[str] = DEFAULT_PEERS,
        shapes: Shapes = None,
        dynamic: Dynamic = None,
        entry: str | None = None,
        cpu: str = "native",
        precision: str = "float32",
        keep: str | os.PathLike[str] | None = None,
    ) -> None:
        self._peers, self._cpu, self._precision = installed_peers(against), resolve_cpu(cpu), precision
        check_precision(precision)
        if self._cpu not in runnable_cpus():
            raise InputError(f"this machine cannot run {self._cpu} code; give --cpu {runnable_cpus()[-1]} or lower")
        find_toolchain()
        kept = None if keep is None else writable_folder(keep)
        self._captured = capture(model, args, kwargs, shapes=shapes, dynamic=dynamic, entry=entry)
        self._verbose = log.isEnabledFor(logging.DEBUG)
        self._temporary = tempfile.TemporaryDirectory(prefix="opcarve-bench-")
        self._scratch = Path(self._temporary.name)
        self._artifacts = Artifacts(self._captured, self._scratch, kept, verbose=self._verbose)

    def _settings(self, threads: int) -> Settings:
        check_counts(threads)
        return Settings(threads or usable_cores(), self._cpu, self._precision)

    @cached_property
    def _reference(self) -> tuple[list[Any], Work]:
        return run_forked(
            partial(outputs_and_work, self._captured), self._scratch, usable_cores(), verbose=self._verbose
        )

    @cached_property
    def _limits(self) -> RooflineProbe:
        return RooflineProbe(self._scratch / "roofline")

    def prepare(self, threads: int = 0) -> dict[str, str | None]:
        """Prepare the peers and measure nothing. Each one's name maps to why it cannot take the model, or None."""
        settings = self._settings(threads)
        return {peer.name: self._artifacts.get(peer, settings).reason for peer in self._peers}

    def measure(self, threads: int = 0, rounds: int = ROUNDS) -> BenchResult:
        """`threads=0` is one for each core that the process may use."""
        check_counts(threads, rounds)
        settings, (expected, work) = self._settings(threads), self._reference
        entries = {peer: self._artifacts.get(peer, settings) for peer in (peer_named(OURS), *self._peers)}
        inputs, inputs_file = inputs_of(self._captured), self._scratch / "inputs.pickle"
        inputs_file.write_bytes(pickle.dumps(inputs))
        log.info("measuring the machine")
        roofline = self._limits.roofline(work, settings.threads, self._precision)
        runtimes = measure_runtimes(
            entries, settings, rounds, inputs_file=inputs_file, expected=expected, verbose=self._verbose
        )
        roofline = self._limits.roofline(work, settings.threads, self._precision, earlier=roofline)
        for peer, artifact in entries.items():
            latency_ms = runtimes[peer.name].latency_ms
            if latency_ms and work.flops is not None:
                flops = min(work.flops, kernel_flops(artifact.folder)) if peer.name == OURS else work.flops
                share = (
                    floor_ms(Work(flops, work.bytes), roofline, peer.precision_for(self._precision)) or 0
                ) / latency_ms
                runtimes[peer.name] = replace(runtimes[peer.name], roofline_share=share)
        return BenchResult(
            ok=runtimes[OURS].reason is None,
            model=self._captured.label,
            inputs={each.name: each.value.shape for each in inputs if each.dtype},
            threads=settings.threads,
            rounds=rounds,
            precision=self._precision,
            cpu=self._cpu,
            processor=processor(),
            work=work,
            roofline=roofline,
            runtimes=runtimes,
        )

    def close(self) -> None:
        self._temporary.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def bench(
    model: Model | Captured,
    args: Sequence[Any] | torch.Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    against: str | Sequence[str] = DEFAULT_PEERS,
    threads: int = 0,
    rounds: int = ROUNDS,
    shapes: Shapes = None,
    dynamic: Dynamic = None,
    entry: str | None = None,
    cpu: str = "native",
    precision: str = "float32",
    keep: str | os.PathLike[str] | None = None,
) -> BenchResult:
    """Build a model and measure it beside the peers in `against`, each in a process of its own.

    A runtime that cannot take the model has a `reason` in place of figures. `Benchmark` measures several thread
    counts from one preparation.
    """
    check_counts(threads, rounds)
    with Benchmark(
        model,
        args,
        kwargs,
        against=against,
        shapes=shapes,
        dynamic=dynamic,
        entry=entry,
        cpu=cpu,
        precision=precision,
        keep=keep,
    ) as benchmark:
        return benchmark.measure(threads, rounds)
