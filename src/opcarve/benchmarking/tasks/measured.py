"""The jobs of a measured process, which holds one runtime."""

import pickle
import sys
from pathlib import Path

import opcarve
from opcarve.benchmarking.measured import peak_rss_bytes
from opcarve.benchmarking.tasks.peers import find_peer
from opcarve.tasks.benchmark import Job, Session, Turn

_loaded: list[tuple[Job, Session]] = []
"""This process's job and its runtime, which last from one call to the next."""


def _read_job(job_file: Path) -> Job:
    job: Job = pickle.loads(job_file.read_bytes())
    return job


def describe(name: str, job_file: Path) -> tuple[str, str]:
    """Return the runtime's version, and its settings in words."""
    from importlib.metadata import version

    job = _read_job(job_file)
    peer = find_peer(job.task, name)
    is_ours = peer.distribution == opcarve.__name__  # Another environment has it on its path, not installed.
    return opcarve.__version__ if is_ours else version(peer.distribution), peer.settings(job)


def prepare(name: str, job_file: Path, folder: Path) -> None:
    """Convert the model for the runtime, into an empty folder."""
    job = _read_job(job_file)
    if convert := find_peer(job.task, name).prepare:
        convert(job, folder)


def start(name: str, job_file: Path, folder: Path) -> None:
    """Load the runtime and give its first answer, which together are a cold start."""
    job = _read_job(job_file)
    session = find_peer(job.task, name).load(job, folder)
    _loaded.append((job, session))
    session.first_answer(job.inputs)


def turn() -> Turn:
    """Time one pass over all the inputs."""
    job, session = _loaded[0]
    return session.take_turn(job.inputs)


def footprint() -> tuple[int, bool]:
    """Return the peak of this process's memory, and whether it has imported torch."""
    return peak_rss_bytes(), sys.modules.get("torch") is not None
