"""This module controls each runtime's process, which is paused whenever it is not that runtime's turn."""

import logging
import os
import signal
import statistics
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from opcarve.benchmarking.artifacts import Artifact
from opcarve.benchmarking.measured import Footprint
from opcarve.benchmarking.peer import Peer
from opcarve.common.worker import Worker, WorkerError

log = logging.getLogger(__name__)

COLD_STARTS = 3
COLD_START_SECONDS = 1.5
"""No further process is started once the cold starts so far have taken this long."""
WARM_UP_SECONDS = 0.03
TURN_SECONDS = 0.15
_JOB_TIMEOUT_SECONDS = 900
_READ_BYTES = 1 << 20


def warm_page_cache(files: Iterable[Path]) -> None:
    """Read the files once, so that a kept artifact starts as a new one does. The disk is not what is measured."""
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.read(_READ_BYTES):
                pass


def thread_limits(threads: int) -> dict[str, str]:
    """Return the environment variables that size a measured process's thread pools."""
    # NumPy's BLAS is not used, and its threads would spin through the cold start.
    return {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1"}


class PausedWorker:
    """This worker is stopped between its jobs, because most thread pools spin for a while after a run.

    Its jobs are the functions of the module named `jobs`. A job that fails raises `WorkerError` or `InputError`.
    """

    def __init__(self, worker: Worker, jobs: str) -> None:
        self._worker = worker
        self._jobs = jobs
        self._is_paused = False
        self._running_ns = 0
        self._waiting_ns = 0

    @property
    def process_id(self) -> int:
        """Return the ID of the process, which is started if there is none."""
        return self._worker.start().pid

    @property
    def contention(self) -> float | None:
        """Return the share of the timed jobs that threads spent waiting for a core, or None if Linux does not say."""
        return self._waiting_ns / (self._running_ns + self._waiting_ns) if self._running_ns else None

    def _call(self, job: str, *args: Any) -> Any:
        """Resume the process, run a job, and return once the process has stopped again."""
        process_id = self.process_id
        os.kill(process_id, signal.SIGCONT)
        self._is_paused = False
        result = self._worker.call(f"{self._jobs}:{job}", *args, timeout=_JOB_TIMEOUT_SECONDS)
        os.kill(process_id, signal.SIGSTOP)
        os.waitid(os.P_PID, process_id, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        self._is_paused = True
        return result

    def _scheduler_times(self) -> tuple[int, int]:
        """Return the nanoseconds for which the process's threads have run, and have waited for a core."""
        running = waiting = 0
        for path in Path(f"/proc/{self.process_id}/task").glob("*/schedstat"):
            with suppress(OSError, ValueError):
                thread_running, thread_waiting, *_ = map(int, path.read_text().split())
                running += thread_running
                waiting += thread_waiting
        return running, waiting

    def _timed_call(self, job: str, *args: Any) -> Any:
        """Run a job that counts towards `contention`."""
        running_before, waiting_before = self._scheduler_times()
        result = self._call(job, *args)
        running, waiting = self._scheduler_times()
        # A thread that has ended takes its times out of the totals.
        self._running_ns += max(running - running_before, 0)
        self._waiting_ns += max(waiting - waiting_before, 0)
        return result


class RuntimeProcess(PausedWorker):
    """This is the process in which one runtime runs one model, with the times that it has reported so far."""

    def __init__(
        self, peer: Peer, artifact: Artifact, threads: int, inputs_file: Path, *, verbose: bool = False
    ) -> None:
        self.peer = peer
        self.name = peer.name
        self.artifact = artifact
        self.cold_starts: list[float] = []
        """These are the seconds of each cold start."""
        self.rounds: list[list[float]] = []
        """These are the seconds of each run, by round."""
        self._threads = threads
        self._inputs_file = inputs_file
        self._latest_run_seconds = 0.0
        self._scratch = tempfile.TemporaryDirectory(dir=inputs_file.parent)
        self._outputs_folder = Path(self._scratch.name, "outputs")
        self._outputs_folder.mkdir()
        environment = {**thread_limits(threads), "TMPDIR": self._scratch.name}
        super().__init__(Worker(verbose=verbose, environment=environment), "opcarve.benchmarking.measured")

    def start(self) -> None:
        """Measure a few cold starts, each in a new process, and warm the last of those processes up."""
        log.info("starting %s", self.name)
        warm_page_cache(self.artifact.files())
        arguments = self.name, self.artifact.folder, self._threads, self._inputs_file, self._outputs_folder
        while len(self.cold_starts) < COLD_STARTS and sum(self.cold_starts) < COLD_START_SECONDS:
            self._end_process()
            self.cold_starts.append(self._call("start", *arguments))
        # Some runtimes plan their memory in the second run.
        self._latest_run_seconds = self._call("turn", WARM_UP_SECONDS)[-1]

    def take_turn(self) -> None:
        """Time this runtime's runs of one round."""
        # The other runtimes have emptied the caches meanwhile. A run that outlasts a whole turn hardly notices.
        warm_up = WARM_UP_SECONDS if self._latest_run_seconds < TURN_SECONDS else None
        self.rounds.append(self._timed_call("turn", TURN_SECONDS, warm_up))
        self._latest_run_seconds = statistics.median(self.rounds[-1])

    def outputs(self) -> list[Any]:
        """Return the arrays that the first run gave."""
        return [np.load(path) for path in sorted(self._outputs_folder.iterdir())]

    def footprint(self) -> Footprint:
        """Return the process's peak memory, and the runtime's libraries in it."""
        footprint: Footprint = self._call("footprint")
        return footprint

    def _end_process(self) -> None:
        if self._is_paused:
            with suppress(WorkerError):
                self._call("unload")
        self._is_paused = False
        self._worker.close()

    def close(self) -> None:
        """End the process and remove its files. Closing twice does no harm."""
        self._end_process()
        self._scratch.cleanup()
