"""The results of `run`."""

from dataclasses import dataclass, field
from typing import Any

from opcarve.common.records.plan import RunPlan
from opcarve.common.records.profile import Profile
from opcarve.common.records.tabular import Tabular


@dataclass(frozen=True)
class OutputSummary:
    """A summary of one output."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    first: tuple[float, ...]
    """Its first few elements."""


@dataclass(frozen=True)
class RunResult(Tabular):
    """The result of running a model or a build once."""

    model: str
    inputs: str
    """Where the inputs came from."""
    milliseconds: float
    """The time of this one cold run. Use `bench` to measure latency."""
    outputs: tuple[OutputSummary, ...]
    value: Any = field(repr=False)
    """What the model returned."""
    arrays: dict[str, Any] = field(repr=False)
    """The same outputs, by name."""
    plan: RunPlan | None = None
    """Which handler ran each call. None for a build folder."""
    profile: Profile | None = None
    """Where the time went, if a profile was asked for."""
    task: str | None = None
    """The build's task, if it was given raw inputs."""
    answers: tuple[Any, ...] = ()
    """The answer to each raw input: an embedding, a list of labels with their scores, or text."""


@dataclass(frozen=True)
class RowError:
    """Why one row of a corpus has no answer."""

    row: int
    """Its number in the output, from 1."""
    message: str


@dataclass(frozen=True, kw_only=True)
class CorpusResult(Tabular):
    """The result of running a build's task over a corpus."""

    model: str
    task: str
    input: str
    output: str
    columns: tuple[str, ...]
    """The names of the columns that were added."""
    rows: int
    """How many rows the output has, with those that failed."""
    resumed: int
    """How many of them an earlier run had answered."""
    failed: int
    """How many have an error in place of an answer. The exit code is 1 if any has."""
    errors: tuple[RowError, ...]
    """The first 20 of those."""
    seconds: float
    """The time of this run, without loading the build."""
