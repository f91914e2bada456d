"""This module runs a job in a fork, where no tool can change the captured model or crash the benchmark."""

import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar, cast

import torch

from opcarve.common.worker import ForkedWorker

Result = TypeVar("Result")

_TIMEOUT_SECONDS = 3600
_CACHE_VARIABLES = ("OPCARVE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


@dataclass(frozen=True)
class _Service(Generic[Result]):
    """This is the object whose `run` the fork calls."""

    job: Callable[[], Result]
    temporary: str
    threads: int

    def run(self) -> Result:
        caches = {variable: f"{self.temporary}/{variable}" for variable in _CACHE_VARIABLES}
        os.environ.update(caches, TMPDIR=self.temporary, CCACHE_DISABLE="1")
        tempfile.tempdir = self.temporary
        # OpenMP's workers do not survive a fork, and their owner would wait for them. A new thread gets its own.
        with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(self.threads,)) as pool:
            return pool.submit(self.job).result()


def run_forked(job: Callable[[], Result], scratch: Path, threads: int, *, verbose: bool = False) -> Result:
    """Return the result of `job`, which runs with empty compiler caches and its temporary files under `scratch`."""
    with (
        tempfile.TemporaryDirectory(dir=scratch) as temporary,
        ForkedWorker(lambda _: _Service(job, temporary, threads), verbose=verbose) as worker,
    ):
        return cast(Result, worker.call("run", timeout=_TIMEOUT_SECONDS))
