"""What a task tells `bench`: its workload, its peers, and how each of them is called.

A measured process may run in another Python environment, so this module imports no other package.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opcarve.common.task_registry import Task
from opcarve.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A workload is what every runtime is timed on, and the way in which their answers are compared."""

    inputs: Sequence[Any]
    """The raw inputs, which must survive pickling."""
    amount: float
    """How much work they are, in `unit`."""
    unit: str
    difference_name: str
    """What `difference` measures, as the report says it."""
    difference: Callable[[Sequence[Any], Sequence[Any]], float]
    """This gets a runtime's answers and the reference's, and says how far apart they are."""


def needs_samples(kind: str) -> InputError:
    """Return the error for a task that has no fair default workload."""
    return InputError(f"the time that this model takes depends on its inputs; give --samples, a folder of {kind}")


@dataclass(frozen=True, kw_only=True)
class Job:
    """A job is all that a measured process is told."""

    task: Task
    model: Path
    """The Hugging Face model's folder, or for opcarve the build."""
    is_quantised: bool
    """Whether a peer that can is to run in int8."""
    threads: int
    inputs: Sequence[Any]


@dataclass(frozen=True)
class Turn:
    """One timed pass of one runtime over all the inputs."""

    answers: list[Any]
    seconds: float
    """The time for the workload's `amount`."""
    first_token_seconds: float | None = None


class Session:
    """A session is a loaded runtime. A task whose time is not that of one call on all inputs overrides the methods."""

    def __init__(self, answer: Callable[[Sequence[Any]], Any]) -> None:
        """`answer` takes a list of raw inputs, and returns an answer for each."""
        self._answer = answer

    def first_answer(self, inputs: Sequence[Any]) -> None:
        """Do the least work that a user would wait for, which ends a cold start."""
        self._answer(inputs[:1])

    def take_turn(self, inputs: Sequence[Any]) -> Turn:
        """Answer all the inputs, and time that."""
        started = time.perf_counter()
        answers = self._answer(inputs)
        return Turn(answers, time.perf_counter() - started)


@dataclass(frozen=True, kw_only=True)
class Peer:
    """A peer is a runtime that can do a task."""

    distribution: str
    """The package whose version is reported."""
    load: Callable[[Job, Path], Session]
    """This is given the folder that `prepare` filled, or else the model's."""
    settings: Callable[[Job], str]
    """This says in a few words how the peer is set up."""
    prepare: Callable[[Job, Path], None] | None = None
    """This converts the model into an empty folder, if the peer needs that."""


def transformers_peer(load: Callable[[Job], Session]) -> Peer:
    """Return transformers on torch as a peer, given the function that loads the job's model with it in float32."""
    return Peer(distribution="transformers", load=lambda job, _: load(job), settings=lambda _: "float32 on torch")
