"""The runtimes of a task are prepared and started, and then take turns."""

import logging
import pickle
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import opcarve
from opcarve.benchmarking.machine import processor
from opcarve.benchmarking.processes import COLD_STARTS, PausedWorker, thread_limits, warm_page_cache
from opcarve.benchmarking.rounds import round_order
from opcarve.benchmarking.tasks.measured import Turn
from opcarve.benchmarking.tasks.peers import PEERS, Job, peer_named
from opcarve.benchmarking.tasks.workload import DIFFERENCES
from opcarve.common.cache import digest
from opcarve.common.records.bench import TaskRuntimeResult
from opcarve.common.worker import Worker
from opcarve.errors import OpcarveError
from opcarve.operators.vendors.reasons import tidy

log = logging.getLogger(__name__)

FORMAT = 1
"""Raise it when a peer comes to prepare its model differently, so that kept ones are not taken for new."""
COLD_START_SECONDS = 6
"""No further process is started once the starts so far have taken this long."""
_OFFLINE = {"HF_HUB_OFFLINE": "1", "NNCF_CI": "1"}
"""The model's files are here, so no runtime needs to ask the hub. NNCF would report its use."""


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


class TaskContestant(PausedWorker):
    def __init__(self, name: str, job: Job, *, python: str | None, scratch: Path, keep: Path | None) -> None:
        """`python` is the interpreter of another environment, to which only opcarve's own package is added."""
        self.name, self._job = name, job
        self._scratch = Path(tempfile.mkdtemp(dir=scratch))
        self._store, self._job_file = keep or self._scratch, self._scratch / "job.pickle"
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

    def _prepared(self) -> Path:
        job = self._job
        if not peer_named(self.name).prepare:
            return job.model
        stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in _files(job.model)]
        key = digest(FORMAT, stamps, self.result.version, self.result.settings, processor())
        if not (folder := self._store / f"{self.name}-{key[:20]}").exists():
            log.info("preparing %s", self.name)
            with tempfile.TemporaryDirectory(prefix=".draft-", dir=self._store) as place:
                (draft := Path(place, "model")).mkdir()
                self._call("prepare", self.name, self._job_file, draft)
                if not folder.exists():  # Another run may have kept the same one meanwhile.
                    draft.rename(folder)
        return folder

    def start(self) -> None:
        version, settings = self._call("describe", self.name, self._job_file)
        self.result = TaskRuntimeResult(version=version, settings=settings)
        warm_page_cache(_files(folder := self._prepared()))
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
        self.turns.append(self._timed_call("turn"))

    def finish(self, amount: float, expected: Sequence[Any] | None) -> None:
        peak, imports_torch = self._call("footprint")
        seconds = tuple(turn.seconds for turn in self.turns)
        firsts = [turn.first_token_seconds for turn in self.turns if turn.first_token_seconds is not None]
        _, difference = DIFFERENCES[self._job.task]
        self.result = replace(
            self.result,
            per_second=amount / statistics.median(seconds),
            round_seconds=seconds,
            first_token_ms=1000 * statistics.median(firsts) if firsts else None,
            contention=self.contention,
            peak_rss_bytes=peak,
            imports_torch=imports_torch,
            difference=None if expected is None else difference(self.turns[-1].answers, expected),
        )

    def close(self) -> None:
        self._worker.close()


def compete(task: str, contestants: Sequence[TaskContestant], rounds: int, amount: float) -> None:
    """Leaves a result with each. A runtime that fails on the way gets a reason, and the others go on."""
    field = list(contestants)

    def attempt(contestant: TaskContestant, step: Callable[[], None]) -> None:
        try:
            step()
        except OpcarveError as error:
            contestant.result = replace(contestant.result, reason=tidy(str(error)))
            field.remove(contestant)
            contestant.close()

    for contestant in list(field):
        attempt(contestant, contestant.start)
    for round_number in range(rounds):
        log.info("round %d of %d", round_number + 1, rounds)
        for contestant in round_order(field, round_number):
            attempt(contestant, contestant.take_turn)
    expected = next((each.turns[-1].answers for each in field if each.name == PEERS[task][0]), None)
    for contestant in list(field):
        attempt(contestant, partial(contestant.finish, amount, expected))
