"""A sample: the inputs of one call of one entry."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Literal, TypeVar

from opcarve.common.records.manifest import UNNAMED_ENTRY
from opcarve.errors import InputError

Inputs = dict[str, Any]
"""Every leaf of an entry's arguments by name, in the order and with the dtypes of `Captured.inputs`."""

EXAMPLES = "the example inputs"
MAX_SAMPLES = 10_000
"""How many a user may give for one entry."""

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample:
    entry: str = UNNAMED_ENTRY
    inputs: Inputs
    origin: Literal["example", "user", "synthetic"]
    label: str
    """What messages call it."""

    def __str__(self) -> str:
        return self.label if self.entry == UNNAMED_ENTRY else f"{self.label} of the entry {self.entry}"


def too_many_samples(source: str) -> InputError:
    return InputError(f"{source} holds more than the limit of {MAX_SAMPLES:,} samples; give some of them")


def round_robin(queues: Iterable[Iterable[Item]]) -> list[Item]:
    """The first of each queue, then the second of each, and so on, so that each entry reads what the others wrote."""
    return [item for turn in zip_longest(*queues) for item in turn if item is not None]
