"""Work on the captured model in a copy of this process, so that no tool can change it, or crash the benchmark."""

import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar, cast

import torch

from opcarve.common.worker import ForkedWorker

Result = TypeVar("Result")

TIME_LIMIT = 3600


def run_forked(job: Callable[[], Result], scratch: Path, threads: int, *, verbose: bool = False) -> Result:
    """Run `job` with empty caches. Its temporary files go under `scratch`."""

    def with_threads() -> Result:
        torch.set_num_threads(threads)
        return job()

    with tempfile.TemporaryDirectory(dir=scratch) as temporary:

        class Service:
            def run(self) -> Result:
                caches = {name: f"{temporary}/{name}" for name in ("OPCARVE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
                os.environ.update(caches, TMPDIR=temporary, CCACHE_DISABLE="1")
                tempfile.tempdir = temporary
                # OpenMP's workers do not survive a fork, and their owner waits for them; a new thread gets its own.
                with ThreadPoolExecutor(1) as pool:
                    return pool.submit(with_threads).result()

        with ForkedWorker(lambda _: Service(), verbose=verbose) as worker:
            return cast(Result, worker.call("run", timeout=TIME_LIMIT))
