"""One runtime's process, which is stopped whenever it is not that runtime's turn."""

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

COLD_STARTS = 3
COLD_START_SECONDS = 1.5
"""No further process is started once the starts so far have taken this long."""
WARM_UP_SECONDS = 0.03
TURN_SECONDS = 0.15
TIME_LIMIT = 900


def warm_page_cache(files: Iterable[Path]) -> None:
    """A new artifact is in the page cache and a kept one may not be. The disk is not what is measured."""
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 20):
                pass


def thread_limits(threads: int) -> dict[str, str]:
    """NumPy's BLAS is not used, and its threads would spin through the cold start."""
    return {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1"}


class PausedWorker:
    """A worker that is stopped between its jobs, because most thread pools spin for a while after a run.

    The jobs are the functions of the module `jobs`. Any method raises WorkerError or InputError if one fails.
    """

    def __init__(self, worker: Worker, jobs: str) -> None:
        self._worker, self._jobs = worker, jobs
        self._alive = False
        self._scheduled = np.zeros(2)

    @property
    def process_id(self) -> int:
        return self._worker.start().pid

    def _call(self, job: str, *args: Any) -> Any:
        process_id = self.process_id
        os.kill(process_id, signal.SIGCONT)
        self._alive = False
        answer = self._worker.call(f"{self._jobs}:{job}", *args, timeout=TIME_LIMIT)
        os.kill(process_id, signal.SIGSTOP)
        os.waitid(os.P_PID, process_id, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        self._alive = True
        return answer

    def _scheduler_times(self) -> Any:
        """How long the process's threads have run, and how long they have been ready with no core to run on."""
        total = np.zeros(2)
        for path in Path(f"/proc/{self.process_id}/task").glob("*/schedstat"):
            with suppress(OSError, ValueError):
                total += [int(field) for field in path.read_text().split()[:2]]
        return total

    def _timed_call(self, job: str, *args: Any) -> Any:
        """A job that counts towards `contention`."""
        before = self._scheduler_times()
        answer = self._call(job, *args)
        self._scheduled += np.maximum(self._scheduler_times() - before, 0)
        return answer

    @property
    def contention(self) -> float | None:
        ran, waited = self._scheduled
        return float(waited / (ran + waited)) if ran else None


class RuntimeProcess(PausedWorker):
    def __init__(self, peer: Peer, artifact: Artifact, threads: int, scratch: Path, *, verbose: bool = False) -> None:
        self.peer, self.artifact, self._threads = peer, artifact, threads
        self._folder = tempfile.TemporaryDirectory(dir=scratch)
        environment = {**thread_limits(threads), "TMPDIR": self._folder.name}
        super().__init__(Worker(verbose=verbose, environment=environment), "opcarve.benchmarking.measured")
        self._outputs = Path(self._folder.name, "outputs")
        self._outputs.mkdir()
        self.cold_starts: list[float] = []
        self.rounds: list[list[float]] = []

    def start(self, inputs_file: Path) -> None:
        warm_page_cache(self.artifact.files())
        arguments = self.peer.name, self.artifact.folder, self._threads, inputs_file, self._outputs
        while len(self.cold_starts) < COLD_STARTS and sum(self.cold_starts) < COLD_START_SECONDS:
            self._end_process()
            self.cold_starts.append(self._call("start", *arguments))
        self._latest: float = self._call("turn", WARM_UP_SECONDS)[-1]  # Some runtimes plan memory in their second run.

    def take_turn(self) -> None:
        # The others have emptied the caches meanwhile. A run that outlasts a whole turn hardly notices.
        warm_up = WARM_UP_SECONDS if self._latest < TURN_SECONDS else None
        self.rounds.append(self._timed_call("turn", TURN_SECONDS, warm_up))
        self._latest = statistics.median(self.rounds[-1])

    def outputs(self) -> list[Any]:
        return [np.load(path) for path in sorted(self._outputs.iterdir())]

    def footprint(self) -> Footprint:
        found: Footprint = self._call("footprint")
        return found

    def _end_process(self) -> None:
        if self._alive:
            with suppress(WorkerError):
                self._call("unload")
        self._alive = False
        self._worker.close()

    def close(self) -> None:
        self._end_process()
        self._folder.cleanup()
