"""What a task is asked, and what it answers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from opcarve.capture.eager.model import EagerModel
from opcarve.native.extension import ExtraCApi
from opcarve.tasks.shared.checkpoint import Checkpoint
from opcarve.tasks.shared.measures import Measure


@dataclass(frozen=True, kw_only=True)
class Request:
    checkpoint: Checkpoint
    samples: Mapping[str, Any]
    """The user's raw inputs by label: strings, Paths of pictures or audio, or whatever else a list held."""
    max_length: int | None
    """The most tokens that the build is to take, if the user said."""
    precision: str
    is_quantised: bool = False
    """Whether weights are rounded, by the precision or to fit a size."""


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """One raw input, through the finished folder and through the reference."""

    label: str
    difference: str | None
    """How the folder's answer differs from the reference's, or None if it does not."""
    error: float | None = None
    """The largest absolute difference, where the answer is numbers."""
    exact: bool = False
    """No weight has a part in it, as in tokenizing, so it must be equal at every precision. It counts as no sample."""
    figure: float | None = None
    """This answer by the recipe's measure."""
    weight: float = 1
    """The figure's weight in a mean, such as the number of words or tokens that it is over."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    entries: Mapping[str, EagerModel]
    dynamic: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """By `ENTRY.NAME:AXIS`."""
    entry_samples: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)
    """By entry, real tensors by input name, on which the entries are verified and calibrated."""
    settings: Mapping[str, Any]
    """Goes into task.json, and is the loaded network's `settings`."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """More files for the folder, by name."""
    addition: ExtraCApi | None = None
    """The task's own functions in the C API."""
    reference: str
    """What the folder is compared with, as the build's summary names it."""
    compare: Callable[[Any], Iterable[Comparison]]
    """Gets the loaded folder."""
    measure: Measure
    """What bounds a quantised build. Some of the comparisons must give a figure by it."""
    notes: Sequence[str] = ()
    """Each limit that the reference does not have. A setting that is not honoured goes to `Checkpoint.audit`."""


class Task(Protocol):
    def suits(self, checkpoint: Checkpoint) -> bool:
        """Whether the model can do this task, from its settings alone."""

    def prepare(self, request: Request) -> Recipe: ...
