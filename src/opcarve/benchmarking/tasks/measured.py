"""The jobs of a measured process, which holds one runtime."""

import pickle
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opcarve.benchmarking.measured import die_with_parent, peak_rss_bytes
from opcarve.benchmarking.tasks.peers import Job, Session, peer_named

NEW_TOKENS = 64

_loaded: list[tuple[Job, Session]] = []


@dataclass(frozen=True)
class Turn:
    answers: list[Any]
    seconds: float
    """For all inputs. To generate, it is for the tokens after each reply's first."""
    first_token_seconds: float | None = None


def _read(job_file: Path) -> Job:
    job: Job = pickle.loads(job_file.read_bytes())
    return job


def describe(name: str, job_file: Path) -> tuple[str, str]:
    """The runtime's version, and its settings in words."""
    from importlib.metadata import version

    import opcarve

    peer = peer_named(name)
    is_ours = peer.distribution == opcarve.__name__  # Another environment has it on its path, not installed.
    return opcarve.__version__ if is_ours else version(peer.distribution), peer.settings(_read(job_file))


def prepare(name: str, job_file: Path, folder: Path) -> None:
    if convert := peer_named(name).prepare:
        convert(_read(job_file), folder)


def start(name: str, job_file: Path, folder: Path) -> None:
    """Load the runtime and give the first answer: one input's, or one token."""
    die_with_parent()
    job = _read(job_file)
    _loaded.append((job, session := peer_named(name).load(job, folder)))
    session.answer(job.inputs[:1], *([1] if job.task == "generate" else []))


def _timed(session: Session, *arguments: Any) -> tuple[list[Any], float]:
    session.forget()
    started = time.perf_counter()
    answers = session.answer(*arguments)
    return answers, time.perf_counter() - started


def turn() -> Turn:
    job, session = _loaded[0]
    if job.task != "generate":
        return Turn(*_timed(session, job.inputs))
    first = sum(_timed(session, [prompt], 1)[1] for prompt in job.inputs)
    replies = [_timed(session, [prompt], NEW_TOKENS) for prompt in job.inputs]
    later = sum(seconds for _, seconds in replies) - first
    return Turn([reply for (reply,), _ in replies], later, first / len(job.inputs))


def footprint() -> tuple[int, bool]:
    """The peak of its memory, and whether it has imported torch."""
    return peak_rss_bytes(), sys.modules.get("torch") is not None
