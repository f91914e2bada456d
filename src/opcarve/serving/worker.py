"""A model's own thread, which computes the work of many requests a step at a time."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from queue import SimpleQueue
from typing import Generic, TypeVar

from opcarve.serving.cores import Cores

Work = TypeVar("Work")


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()


class Worker(ABC, Generic[Work]):
    """A worker sleeps until there is work, and then steps until there is none. Work that comes meanwhile joins in."""

    def __init__(self, model: str, cores: Cores) -> None:
        self._model = model
        self._cores = cores
        self._inbox: SimpleQueue[Work | None] = SimpleQueue()
        self._is_closed = False
        self._loop: asyncio.AbstractEventLoop
        self._thread = threading.Thread(target=self._run, name=f"opcarve {model}", daemon=True)
        self._thread.start()

    @abstractmethod
    def admit(self, work: Work) -> None:
        """Take on new work."""

    @abstractmethod
    def step(self) -> bool:
        """Compute a little, and return whether any work is left. A failure goes to the work that it belongs to."""

    def submit(self, work: Work) -> None:
        """Queue work, from the event loop."""
        self._loop = asyncio.get_running_loop()
        self._inbox.put(work)

    def wake(self, events: Iterable[asyncio.Event]) -> None:
        """Set the events of all the requests that a step has served, waking the event loop once."""
        if listed := list(events):
            try:
                self._loop.call_soon_threadsafe(_set_all, listed)
            except RuntimeError:  # The server has stopped without waiting for its requests.
                self._is_closed = True

    def close(self) -> None:
        """End the thread after its present step."""
        self._is_closed = True
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        while not self._is_closed:
            self._admit_next()
            with self._cores.turn(self._model):
                while self._admit_waiting() and self.step():
                    self._cores.give_way()

    def _admit_next(self) -> None:
        if (work := self._inbox.get()) is not None:
            self.admit(work)

    def _admit_waiting(self) -> bool:
        """Admit all that has come, and return whether the worker is still open."""
        while not self._inbox.empty():
            self._admit_next()
        return not self._is_closed
