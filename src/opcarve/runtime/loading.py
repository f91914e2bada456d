"""`load`: a build folder to the kind of network that it holds."""

import os

from opcarve.common.files import user_path
from opcarve.runtime.folder import read_manifest
from opcarve.runtime.network import Network
from opcarve.runtime.tasks import open_task


def load(
    folder: str | os.PathLike[str], threads: int = 0, cpu: str | None = None, *, check_weights: bool = True
) -> Network:
    """Open a build folder. `threads=0` uses one thread for each core that the process may use.

    Of a build for several CPUs, the best that this machine runs is used, but none above `cpu`. A build made with a
    task has that task's methods: `embed`, `classify`, `generate` and `stream`, or `transcribe`.

    The weights are compared with their checksum, unless `check_weights` is false because they were checked already.
    """
    if task := read_manifest(user_path(folder)).get("task"):
        return open_task(task, user_path(folder), threads, cpu, check_weights=check_weights)
    return Network(folder, threads, cpu, check_weights=check_weights)
