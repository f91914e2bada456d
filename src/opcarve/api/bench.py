"""This module holds `bench`, which measures a model's latency, cold start, memory, size and error beside peers."""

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
from opcarve.benchmarking.artifacts import Artifact, Artifacts
from opcarve.benchmarking.forked import run_forked
from opcarve.benchmarking.inputs import inputs_of
from opcarve.benchmarking.machine import processor, usable_cores
from opcarve.benchmarking.peer import DEFAULT_PEERS, Peer, Settings, installed_peers, peer_named
from opcarve.benchmarking.peers.native import kernel_flops
from opcarve.benchmarking.reference import outputs_and_work
from opcarve.benchmarking.results import measure_runtimes
from opcarve.benchmarking.roofline import RooflineProbe, floor_ms
from opcarve.capture.model import Captured, Model
from opcarve.capture.pipeline import capture_graph
from opcarve.capture.request import ModelRequest
from opcarve.capture.sizes import Dynamic, Shapes
from opcarve.common.paths import user_path
from opcarve.common.records.bench import OURS, BenchResult, Roofline, Work
from opcarve.errors import InputError
from opcarve.native.toolchain.compilers import find_toolchain
from opcarve.native.toolchain.cpus import resolve_cpu, runnable_cpus
from opcarve.runtime.network import MAX_THREADS

log = logging.getLogger(__name__)

ROUNDS = 6
"""In six rounds, each of two, three or six runtimes takes every position in the order equally often."""


def check_counts(threads: int, rounds: int = ROUNDS) -> None:
    """Raise `InputError` unless these are a valid `--threads` and `--rounds`."""
    if not isinstance(threads, int) or not 0 <= threads <= MAX_THREADS:
        raise InputError(f"--threads is {threads!r}; give 1 to {MAX_THREADS}, or 0 for one on each core")
    if not isinstance(rounds, int) or rounds < 1:
        raise InputError(f"--rounds is {rounds!r}; give 1 or more")


def writable_folder(path: str | os.PathLike[str]) -> Path:
    """Make the folder that `--keep` names, and return its absolute path."""
    folder = user_path(path).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot keep artifacts in {path}: {error.strerror}; choose another folder") from error
    return folder


def _runnable_cpu(cpu: str) -> str:
    resolved = resolve_cpu(cpu)
    if resolved not in runnable_cpus():
        raise InputError(f"this machine cannot run {resolved} code; give --cpu {runnable_cpus()[-1]} or lower")
    return resolved


def _runtime_floor_ms(peer: Peer, artifact: Artifact, work: Work, roofline: Roofline, precision: str) -> float | None:
    """Return the least time in which one runtime could do the work, or None if the model's FLOPs are unknown."""
    if peer.name == OURS and work.flops is not None:
        # Arithmetic that our kernels avoid must not count as arithmetic that they did quickly.
        work = replace(work, flops=min(work.flops, kernel_flops(artifact.folder)))
    return floor_ms(work, roofline, peer.precision_for(precision))


class Benchmark:
    """A benchmark captures and prepares one model once, and can then measure it at any number of thread counts.

    Its arguments are those of `bench`. Use it in a `with` block, or call `close`, to remove its temporary files.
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
        # Every option is checked before the capture, which is slow.
        self._peers = installed_peers(against)
        self._cpu = _runnable_cpu(cpu)
        check_precision(precision)
        self._precision = precision
        find_toolchain()
        keep_folder = None if keep is None else writable_folder(keep)

        self._captured = capture_graph(ModelRequest(model, args, kwargs, shapes, dynamic, entry))
        self._verbose = log.isEnabledFor(logging.DEBUG)
        self._temporary = tempfile.TemporaryDirectory(prefix="opcarve-bench-")
        self._scratch = Path(self._temporary.name)
        self._artifacts = Artifacts(self._captured, self._scratch, keep_folder, verbose=self._verbose)

    def _settings(self, threads: int) -> Settings:
        return Settings(threads or usable_cores(), self._cpu, self._precision)

    @cached_property
    def _outputs_and_work(self) -> tuple[list[Any], Work]:
        job = partial(outputs_and_work, self._captured)
        return run_forked(job, self._scratch, usable_cores(), verbose=self._verbose)

    @cached_property
    def _probe(self) -> RooflineProbe:
        return RooflineProbe(self._scratch / "roofline")

    def prepare(self, threads: int = 0) -> dict[str, str | None]:
        """Prepare the peers' artifacts, and measure nothing.

        The result maps each peer's name to the reason why it cannot take the model, or to None if it is ready.
        """
        check_counts(threads)
        settings = self._settings(threads)
        return {peer.name: self._artifacts.get(peer, settings).reason for peer in self._peers}

    def measure(self, threads: int = 0, rounds: int = ROUNDS) -> BenchResult:
        """Measure every runtime on `threads` threads, or with 0 on one for each core, in `rounds` turns each."""
        check_counts(threads, rounds)
        settings = self._settings(threads)
        expected, work = self._outputs_and_work
        artifacts = {peer: self._artifacts.get(peer, settings) for peer in (peer_named(OURS), *self._peers)}
        inputs = inputs_of(self._captured)
        inputs_file = self._scratch / "inputs.pickle"
        inputs_file.write_bytes(pickle.dumps(inputs))

        # The machine is measured before and after the runtimes, and the better figures count.
        log.info("measuring the machine's roofline")
        roofline = self._probe.roofline(work, settings.threads, self._precision)
        runtimes = measure_runtimes(
            artifacts, settings, rounds, inputs_file=inputs_file, expected=expected, verbose=self._verbose
        )
        roofline = self._probe.roofline(work, settings.threads, self._precision, earlier=roofline)

        for peer, artifact in artifacts.items():
            runtime = runtimes[peer.name]
            if runtime.latency_ms:
                floor = _runtime_floor_ms(peer, artifact, work, roofline, self._precision)
                share = None if floor is None else floor / runtime.latency_ms
                runtimes[peer.name] = replace(runtime, roofline_share=share)
        return BenchResult(
            ok=runtimes[OURS].reason is None,
            model=self._captured.label,
            inputs={leaf.name: leaf.value.shape for leaf in inputs if leaf.dtype},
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
        """Remove the build, and every artifact that is not in the folder `keep`."""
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
    """Build a model, and measure it beside other runtimes, each in a process of its own.

    `model`, `args`, `kwargs`, `shapes`, `dynamic` and `entry` name the model, as `help(opcarve)` describes.

    `against` names the peers: `eager`, `onnxruntime`, `openvino`, `aoti`, `executorch`, or `all`. Every runtime gets
    `threads` threads, or with 0 one for each core, and takes one turn in each of `rounds` rounds. `cpu` and
    `precision` are as for `build`, and a peer follows the precision if it has a counterpart. `keep` names a folder in
    which the peers' prepared models stay for later calls; opcarve's own is always built anew.

    A runtime that cannot take the model has a `reason` in place of figures, and `ok` is false if that runtime is
    opcarve. To measure several thread counts from one preparation, use `Benchmark`.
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
