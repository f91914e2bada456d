"""`load`, which opens a build folder as a plain network or as that of its task."""

import os

from ..common.paths import user_path
from .folder import read_manifest
from .network import Network
from .tasks import open_task
from .tasks.base import DEFAULT_MAX_SEQUENCES


def load(
    folder: str | os.PathLike[str],
    threads: int = 0,
    cpu: str | None = None,
    *,
    check_weights: bool = True,
    max_sequences: int = DEFAULT_MAX_SEQUENCES,
    cache_bytes: int | None = None,
) -> Network:
    """Open a build folder. A build made with `--task` has that task's methods as well as its entries.

    `threads=0` uses one thread for each core that the process may use. A build for several ISA levels uses the best
    that this machine runs, but none above `cpu`. The weights are compared with their checksum; pass
    `check_weights=False` only if they have been checked already.

    A build that generates tokens computes up to `max_sequences` replies together, in a KV cache of `cache_bytes`.
    That is by default 1 GiB, or one whole context window if that is more. Neither changes a reply.
    """
    path = user_path(folder)
    if task := read_manifest(path).get("task"):
        limits = {"max_sequences": max_sequences, "cache_bytes": cache_bytes}
        return open_task(task, path, threads, cpu, check_weights=check_weights, **limits)
    return Network(folder, threads, cpu, check_weights=check_weights)
