"""The request that a task's `prepare` gets, and the recipe that it returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from opcarve.capture.eager.model import EagerModel
from opcarve.native.extension import ExtraCApi
from opcarve.reference.raw_samples import RawSamples
from opcarve.tasks.shared.checkpoint import Checkpoint
from opcarve.tasks.shared.measures import Measure


class Fit(IntEnum):
    """How well a model suits a task. `--task auto` takes the task that fits best."""

    NONE = 0
    """The model cannot do the task."""
    FALLBACK = 1
    """It can, as nearly any model of its kind could, so this is its purpose only if it has no other."""
    PRETRAINED = 2
    """The task is what it was pretrained on, though it may since have been put to another use."""
    DECLARED = 3
    """Files beside the weights say that it is meant for the task."""
    FINE_TUNED = 4
    """It was saved with a head that serves this task alone."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """A request holds the model, and the options of `build` that bear on a task."""

    checkpoint: Checkpoint
    samples: RawSamples
    """The user's raw inputs by label: strings, Paths of pictures or audio, or whatever else a list held."""
    max_length: int | None
    """The most tokens that the build is to take, if the user said."""
    precision: str
    is_quantised: bool = False
    """Whether weights are quantised, by the precision or to fit a size."""
    may_have_4_bits: bool = False
    """Whether weights may get fewer than 8 bits, which are rounded on a longer text."""
    is_auto: bool = False
    """Whether `--task auto` chose the task, and not the user."""
    is_fallback: bool = False
    """Whether the task's first recipe, which `has_fallback`, could not be captured or lowered."""


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """A comparison is the result of one raw input, given both to the finished folder and to the reference."""

    label: str
    difference: str | None
    """How the folder's answer differs from the reference's, or None if it does not."""
    error: float | None = None
    """The largest absolute difference, where the answer is numbers."""
    exact: bool = False
    """Whether no weight has a part in it, as in tokenizing.

    It must then be equal at every precision, and it does not count as a sample.
    """
    figure: float | None = None
    """This answer's figure by the recipe's measure."""
    weight: float = 1
    """The figure's weight in a mean, such as the number of words or tokens that it is over."""


def exact_comparison(label: str, is_equal: bool, difference: str) -> Comparison:
    """Return a comparison that must hold at every precision. `difference` is what it reports if it does not."""
    return Comparison(label=label, difference=None if is_equal else difference, exact=True)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A recipe says what to compile for a task, what its runtime class must know, and how to verify the result."""

    entries: Mapping[str, EagerModel]
    dynamic: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """The range of each dynamic axis, by `ENTRY.NAME:AXIS`."""
    entry_samples: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)
    """For each entry, real tensors by input name, on which it is verified and calibrated."""
    calibration_samples: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)
    """If there are any, weights are calibrated on these instead. Each has all its entry's inputs, in their dtypes."""
    settings: Mapping[str, Any]
    """This goes into task.json, and becomes the loaded network's `settings`."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """The contents of further files for the folder, by name."""
    c_api: ExtraCApi | None = None
    """The task's own functions in the C API."""
    reference: str
    """The name of what the folder is compared with, for the build's summary."""
    compare: Callable[[Any], Iterable[Comparison]]
    """This is given the loaded folder, and compares it with the reference."""
    measure: Measure
    """The measure that bounds a quantised build. Some of the comparisons must give a figure by it."""
    notes: Sequence[str] = ()
    """Each limit that the reference does not have. A setting that is not honoured goes to `Checkpoint.audit`."""
    has_fallback: bool = False
    """Whether the task has plainer entries to offer, if these cannot be captured or lowered."""
