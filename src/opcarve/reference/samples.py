"""This module defines a sample, which is the inputs of one call of one entry."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Literal, TypeVar

from opcarve.common.records.manifest import UNNAMED_ENTRY
from opcarve.errors import InputError

Inputs = dict[str, Any]
"""These are the leaves of an entry's arguments by name, in the order and with the dtypes of `Captured.inputs`."""
Origin = Literal["example", "user", "synthetic"]

EXAMPLES = "the example inputs"
MAX_SAMPLES = 10_000
"""A user may give this many samples for one entry."""

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample:
    """A sample holds the inputs of one call, and where they came from."""

    entry: str = UNNAMED_ENTRY
    inputs: Inputs
    origin: Origin
    label: str
    """The name that messages give it."""

    def __str__(self) -> str:
        return self.label if self.entry == UNNAMED_ENTRY else f"{self.label} of the entry {self.entry}"


def too_many_samples(source: str) -> InputError:
    """Return the refusal of a file, folder or list that is past MAX_SAMPLES."""
    return InputError(f"{source} holds more than the limit of {MAX_SAMPLES:,} samples; give some of them")


def round_robin(queues: Iterable[Iterable[Item]]) -> list[Item]:
    """Interleave the queues, so that, for example, every entry reads the state that the others wrote."""
    return [item for turn in zip_longest(*queues) for item in turn if item is not None]
