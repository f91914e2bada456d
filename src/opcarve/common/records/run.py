"""What `run` reports."""

from dataclasses import dataclass, field
from typing import Any

from opcarve.common.records.plan import RunPlan
from opcarve.common.records.profile import Profile
from opcarve.common.records.tabular import Tabular


@dataclass(frozen=True)
class OutputSummary:
    name: str
    dtype: str
    shape: tuple[int, ...]
    first: tuple[float, ...]
    """The first few elements."""


@dataclass(frozen=True)
class RunResult(Tabular):
    model: str
    inputs: str
    """Where the inputs came from."""
    milliseconds: float
    """Of this one run, cold. `bench` measures latency."""
    outputs: tuple[OutputSummary, ...]
    value: Any = field(repr=False)
    """What the model returned."""
    arrays: dict[str, Any] = field(repr=False)
    """The same by output name."""
    plan: RunPlan | None = None
    """None for a build folder."""
    profile: Profile | None = None
    task: str | None = None
    """The build's task, if it was given raw inputs."""
    answers: tuple[Any, ...] = ()
    """One for each raw input: an embedding, a list of labels with their scores, or text."""
