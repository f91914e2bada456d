"""One runtime's process, which is stopped whenever it is not that runtime's turn."""

import os
import signal
import statistics
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from opcarve.benchmarking.artifacts import Artifact
from opcarve.benchmarking.measured import Footprint
from opcarve.benchmarking.peer import Peer
from opcarve.worker import Worker, WorkerError

COLD_STARTS = 3
COLD_START_SECONDS = 1.5
"""No further process is started once the starts so far have taken this long."""
WARM_UP_SECONDS = 0.03
TURN_SECONDS = 0.15
TIME_LIMIT = 900


class Contestant:
    """Any method raises WorkerError or InputError if the runtime fails."""

    def __init__(self, peer: Peer, artifact: Artifact, threads: int, scratch: Path, *, verbose: bool = False) -> None:
        self.peer, self.artifact, self._threads = peer, artifact, threads
        self._folder = tempfile.TemporaryDirectory(dir=scratch)
        pools = {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
        # NumPy's BLAS is not used, and its threads would spin through the cold start.
        environment = {**pools, "OPENBLAS_NUM_THREADS": "1", "TMPDIR": self._folder.name}
        self._worker = Worker(verbose=verbose, environment=environment)
        self._alive = False
        self._outputs = Path(self._folder.name, "outputs")
        self._outputs.mkdir()
        self.cold_starts: list[float] = []
        self.rounds: list[list[float]] = []
        self._scheduled = np.zeros(2)

    @property
    def process_id(self) -> int:
        return self._worker.start().pid

    def _call(self, job: str, *args: Any) -> Any:
        """Between jobs the process is stopped: most thread pools spin for a while after a run."""
        process_id = self.process_id
        os.kill(process_id, signal.SIGCONT)
        self._alive = False
        answer = self._worker.call(f"opcarve.benchmarking.measured:{job}", *args, timeout=TIME_LIMIT)
        os.kill(process_id, signal.SIGSTOP)
        os.waitid(os.P_PID, process_id, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        self._alive = True
        return answer

    def start(self, inputs_file: Path) -> None:
        # A new artifact is in the page cache and a kept one may not be. The disk is not what is measured.
        for path in self.artifact.files():
            with path.open("rb", buffering=0) as file:
                while file.read(1 << 20):
                    pass
        arguments = self.peer.name, self.artifact.folder, self._threads, inputs_file, self._outputs
        while len(self.cold_starts) < COLD_STARTS and sum(self.cold_starts) < COLD_START_SECONDS:
            self._end_process()
            self.cold_starts.append(self._call("start", *arguments))
        self._latest: float = self._call("turn", WARM_UP_SECONDS)[-1]  # Some runtimes plan memory in their second run.

    def _scheduler_times(self) -> Any:
        """How long the process's threads have run, and how long they have been ready with no core to run on."""
        total = np.zeros(2)
        for path in Path(f"/proc/{self.process_id}/task").glob("*/schedstat"):
            with suppress(OSError, ValueError):
                total += [int(field) for field in path.read_text().split()[:2]]
        return total

    @property
    def contention(self) -> float | None:
        ran, waited = self._scheduled
        return float(waited / (ran + waited)) if ran else None

    def take_turn(self) -> None:
        # The others have emptied the caches meanwhile. A run that outlasts a whole turn hardly notices.
        warm_up = WARM_UP_SECONDS if self._latest < TURN_SECONDS else None
        before = self._scheduler_times()
        self.rounds.append(self._call("turn", TURN_SECONDS, warm_up))
        self._scheduled += np.maximum(self._scheduler_times() - before, 0)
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
