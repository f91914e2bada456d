"""The turns that models take on the cores.

Two models that computed at once would spin in each other's way. So one computes at a time, on all the cores, and
gives way between its steps. The model that has had the least time goes next.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

_MIN_TURN_SECONDS = 0.005
"""Changing models empties the CPU's caches, so a turn lasts at least this long."""


class Cores:
    """A lock on the cores, which is fair between models."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: str | None = None
        self._waiting: list[tuple[str, threading.Event]] = []
        self._seconds_used: defaultdict[str, float] = defaultdict(float)
        self._clock = 0.0
        """The seconds of the latest holder. A model that was idle starts from here, so it saves up no credit."""
        self._turn_began = self._charged_until = 0.0

    @contextmanager
    def turn(self, model: str) -> Iterator[None]:
        """Hold the cores for a model. Call `give_way` between the steps of a long job."""
        granted = threading.Event()
        with self._lock:
            self._charge()
            self._seconds_used[model] = max(self._seconds_used[model], self._clock)
            self._waiting.append((model, granted))
            if self._holder is None:
                self._hand_over()
        granted.wait()
        try:
            yield
        finally:
            with self._lock:
                self._charge()
                self._hand_over()

    def give_way(self) -> None:
        """Let any model that has had less time compute first. Only the holder calls this."""
        if not self._waiting or time.monotonic() - self._turn_began < _MIN_TURN_SECONDS:
            return
        granted = threading.Event()
        with self._lock:
            assert self._holder is not None
            self._charge()
            self._waiting.append((self._holder, granted))
            self._hand_over()
        granted.wait()

    def _charge(self) -> None:
        now = time.monotonic()
        if self._holder is not None:
            self._seconds_used[self._holder] += now - self._charged_until
            self._clock = self._seconds_used[self._holder]
        self._charged_until = now

    def _hand_over(self) -> None:
        self._holder = None
        if self._waiting:
            first = min(self._waiting, key=lambda waiter: self._seconds_used[waiter[0]])
            self._waiting.remove(first)
            self._holder, granted = first
            self._turn_began = self._charged_until
            granted.set()
