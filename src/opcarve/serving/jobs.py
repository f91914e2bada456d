"""Threads for work that cannot be batched, such as a recording or a picture, which take turns on the cores."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from opcarve.serving.cores import Cores

Result = TypeVar("Result")


class _Abandoned(BaseException):
    """The job's client has left. No handler of `Exception` on the way up may take this for a failure."""


class JobThreads:
    """Each job has a thread, so that it can stop anywhere for a shorter one. Only one of them computes at a time."""

    def __init__(self, model: str, cores: Cores, max_jobs: int) -> None:
        self._model = model
        self._cores = cores
        self._executor = ThreadPoolExecutor(max_jobs, f"opcarve {model}")
        self._current = threading.local()

    async def run(self, job: Callable[[], Result]) -> Result:
        """Return what a job returns. If this is cancelled, the job ends at its next `checkpoint`."""
        abandoned = threading.Event()
        try:
            return await asyncio.get_running_loop().run_in_executor(self._executor, self._run, job, abandoned)
        finally:
            abandoned.set()

    def _run(self, job: Callable[[], Result], abandoned: threading.Event) -> Result:
        self._current.abandoned = abandoned
        with self._cores.turn(self._model):
            self.checkpoint()
            return job()

    def may_go_on(self) -> bool:
        """Give way to other jobs, and then return whether this thread's job is still wanted."""
        self._cores.give_way()
        return not self._current.abandoned.is_set()

    def checkpoint(self) -> None:
        """Give way to other jobs, and end this thread's job if its client has left."""
        if not self.may_go_on():
            raise _Abandoned

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)
