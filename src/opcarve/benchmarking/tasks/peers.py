"""The runtimes that can do a task: opcarve's own build, and the peers that the task lists."""

from collections.abc import Sequence
from pathlib import Path

import opcarve
from opcarve.common.records.bench import OURS
from opcarve.common.task_registry import Task
from opcarve.errors import InputError
from opcarve.tasks.benchmark import Job, Peer, Session
from opcarve.tasks.parts import peers_module


def _load_build(job: Job, folder: Path) -> Session:
    return peers_module(job.task).own_session(opcarve.load(folder, job.threads))


def _build_settings(job: Job) -> str:
    from opcarve.runtime.folder import read_manifest

    manifest = read_manifest(job.model)
    return f"{manifest['precision']} for {manifest['cpu']}"


def find_peer(task: Task, name: str) -> Peer:
    """Return one of the runtimes that `choose_peers` has named."""
    if name == OURS:
        return Peer(distribution=opcarve.__name__, load=_load_build, settings=_build_settings)
    return peers_module(task).PEERS[name]


def reference_name(task: Task) -> str:
    """Return the name of the peer whose answers the other runtimes' are compared with."""
    return next(iter(peers_module(task).PEERS))


def choose_peers(task: Task, against: str | Sequence[str]) -> list[str]:
    """Return the names of the runtimes to measure: opcarve, the reference, and the peers in `--against`."""
    known = list(peers_module(task).PEERS)
    joined = against if isinstance(against, str) else ",".join(against)
    names = [name for name in map(str.strip, joined.split(",")) if name]
    for name in names:
        if name not in (*known, OURS, "all"):
            raise InputError(f"--against: no peer {name!r} can {task.name}; choose from {', '.join(known)}, or all")
    if "all" in names:
        names = known
    return list(dict.fromkeys([OURS, reference_name(task), *names]))
