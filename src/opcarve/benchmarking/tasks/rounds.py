"""Measuring the runtimes of a task: each is prepared and started in its own process, and then they take turns."""

import logging
import pickle
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import opcarve
from opcarve.benchmarking.machine import processor
from opcarve.benchmarking.processes import COLD_STARTS, PausedWorker, thread_limits, warm_page_cache
from opcarve.benchmarking.rounds import Rotation
from opcarve.benchmarking.tasks.peers import find_peer
from opcarve.common.cache import digest
from opcarve.common.records.bench import TaskRuntimeResult
from opcarve.common.worker import Worker
from opcarve.tasks.benchmark import Job, Turn, Workload

log = logging.getLogger(__name__)

PREPARATION_VERSION = 1
"""Raise this when a peer changes how it prepares its model, so that models kept by `--keep` are made again."""
COLD_START_SECONDS = 6
"""No further process is started once the starts so far have taken this long."""
_OFFLINE = {"HF_HUB_OFFLINE": "1", "NNCF_CI": "1"}
"""The model's files are here, so no runtime needs to ask the hub. NNCF would report its use."""


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


class TaskProcess(PausedWorker):
    """The process of one runtime, with what has been measured of it so far."""

    def __init__(self, name: str, job: Job, *, python: str | None, scratch: Path, keep: Path | None) -> None:
        """`python` is the interpreter of another environment, to which only opcarve's own package is added."""
        self.name = name
        self._job = job
        self._scratch = Path(tempfile.mkdtemp(dir=scratch))
        self._prepared_models = keep or self._scratch
        self._job_file = self._scratch / "job.pickle"
        self._job_file.write_bytes(pickle.dumps(job))
        environment = {**thread_limits(job.threads), **_OFFLINE, "TMPDIR": str(self._scratch)}
        environment["RAYON_NUM_THREADS"] = str(job.threads)  # The tokenizers' own pool.
        if python:
            (self._scratch / "opcarve").symlink_to(Path(opcarve.__file__).parent)
            environment["PYTHONPATH"] = str(self._scratch)
        worker = Worker(
            verbose=log.isEnabledFor(logging.DEBUG), environment=environment, python=python or sys.executable
        )
        super().__init__(worker, "opcarve.benchmarking.tasks.measured")
        self.result = TaskRuntimeResult()
        self.turns: list[Turn] = []

    def _prepare(self) -> Path:
        """Return the folder that the runtime loads. Convert the model into it, unless that was done before."""
        job = self._job
        if not find_peer(job.task, self.name).prepare:
            return job.model
        stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in _files(job.model)]
        key = digest(PREPARATION_VERSION, stamps, self.result.version, self.result.settings, processor())
        folder = self._prepared_models / f"{self.name}-{key[:20]}"
        if not folder.exists():
            log.info("preparing %s", self.name)
            with tempfile.TemporaryDirectory(prefix=".draft-", dir=self._prepared_models) as scratch:
                draft = Path(scratch, "model")
                draft.mkdir()
                self._call("prepare", self.name, self._job_file, draft)
                if not folder.exists():  # Another run may have kept the same one meanwhile.
                    draft.rename(folder)
        return folder

    def start(self) -> None:
        """Prepare the runtime, time a few cold starts, and warm the last process up."""
        version, settings = self._call("describe", self.name, self._job_file)
        self.result = TaskRuntimeResult(version=version, settings=settings)
        folder = self._prepare()
        warm_page_cache(_files(folder))
        log.info("starting %s", self.name)
        times: list[float] = []
        while len(times) < COLD_STARTS and sum(times) < COLD_START_SECONDS:
            self.close()
            started = time.perf_counter()
            self._call("start", self.name, self._job_file, folder)
            times.append(time.perf_counter() - started)
        self.result = replace(self.result, cold_start_ms=1000 * min(times))
        self._call("turn")  # Some runtimes plan or compile for each size that they meet.

    def take_turn(self) -> None:
        """Time one pass over the inputs."""
        self.turns.append(self._timed_call("turn"))

    def finish(self, workload: Workload, expected: Sequence[Any] | None) -> None:
        """Complete `result`. `expected` has the reference's answers, if it could be measured."""
        peak, imports_torch = self._call("footprint")
        seconds = tuple(turn.seconds for turn in self.turns)
        first_tokens = [turn.first_token_seconds for turn in self.turns if turn.first_token_seconds is not None]
        self.result = replace(
            self.result,
            per_second=workload.amount / statistics.median(seconds),
            round_seconds=seconds,
            first_token_ms=1000 * statistics.median(first_tokens) if first_tokens else None,
            contention=self.contention,
            peak_rss_bytes=peak,
            imports_torch=imports_torch,
            difference=None if expected is None else workload.difference(self.turns[-1].answers, expected),
        )

    def close(self) -> None:
        """End the process. A later job starts another."""
        self._worker.close()


def run_rounds(processes: Sequence[TaskProcess], rounds: int, workload: Workload, reference: str) -> None:
    """Measure the runtimes, and leave a `result` with each. One that fails gets a reason, and the others go on."""
    rotation = Rotation(processes)
    rotation.run(rounds)
    expected = next((process.turns[-1].answers for process in rotation.active if process.name == reference), None)
    rotation.for_all(lambda process: process.finish(workload, expected))
    for process in processes:
        process.result = replace(process.result, reason=rotation.reasons.get(process.name))
