"""This module lets the runtimes take turns, so that any drift of the machine reaches all of them alike."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, Protocol, TypeVar

from opcarve.errors import OpcarveError
from opcarve.operators.vendors.reasons import tidy

log = logging.getLogger(__name__)


class TimedProcess(Protocol):
    """A timed process holds one runtime. Its `start` and `take_turn` raise `OpcarveError` if the runtime fails."""

    name: str

    def start(self) -> None: ...

    def take_turn(self) -> None: ...

    def close(self) -> None: ...


Item = TypeVar("Item")
Process = TypeVar("Process", bound=TimedProcess)


def round_order(items: Sequence[Item], round_number: int) -> list[Item]:
    """Return the items in the order of one round, which is a row of a Williams square.

    Over the rounds, each item takes every position, and follows every other item, equally often.
    """
    count = len(items)
    # The offsets are 0, 1, -1, 2, -2 and so on.
    offsets = [(position + 1) // 2 if position % 2 else -(position // 2) for position in range(count)]
    row = [items[(round_number + offset) % count] for offset in offsets]
    # An odd number of items is balanced only if every second square is mirrored.
    is_mirrored = count % 2 == 1 and (round_number // count) % 2 == 1
    return row[::-1] if is_mirrored else row


class Rotation(Generic[Process]):
    """A rotation runs the processes in turn. One that fails is closed and gets a reason, and the others go on."""

    def __init__(self, processes: Iterable[Process]) -> None:
        self.active = list(processes)
        """These processes have not failed so far."""
        self.reasons: dict[str, str] = {}
        """This says, by name, why each of the others failed."""

    def _attempt(self, process: Process, step: Callable[[Process], None]) -> None:
        try:
            step(process)
        except OpcarveError as error:
            self.reasons[process.name] = tidy(str(error))
            self.active.remove(process)
            process.close()

    def for_all(self, step: Callable[[Process], None]) -> None:
        """Take one step with every active process."""
        for process in list(self.active):
            self._attempt(process, step)

    def run(self, rounds: int) -> None:
        """Start every process, and give each one turn in every round."""
        self.for_all(lambda process: process.start())
        for round_number in range(rounds):
            log.info("timing round %d of %d", round_number + 1, rounds)
            for process in round_order(self.active, round_number):
                self._attempt(process, lambda process: process.take_turn())
