"""Reports how far a long stage has come: its name, its count and the time left.

The report is a line in the log now and then, unless the command line has set a display that can be redrawn.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic
from typing import Self, TypeVar

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Display = Callable[[str], None]
"""A display shows one line in place of the last. The empty line wipes it."""

_SECONDS_BEFORE_LOGGING = 10
_SECONDS_BETWEEN_LOG_LINES = 30
_SECONDS_BETWEEN_REDRAWS = 0.1
_SECONDS_BEFORE_ESTIMATING = 1
_RECENT_SECONDS = 120
"""The time left follows from the pace over so long, since the first items may have come from a cache."""

_display: ContextVar[Display | None] = ContextVar("display", default=None)


@contextmanager
def showing_progress(display: Display) -> Iterator[None]:
    """Send the progress of the stages that begin in this block to a display, and none of it to the log."""
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
        display("")


def _rough_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


class Progress:
    """A Progress counts the items of one stage. It ends at its total, or else with its `with` block."""

    def __init__(self, stage: str, total: int | None, items: str, *, done: int = 0) -> None:
        """The line reads as `rounding 3 of 211 weights`. `done` counts what an earlier run has finished."""
        self._stage, self._total, self._items, self._done = stage, total, items, done
        self._display = _display.get()
        now = monotonic()
        self._recent_counts = deque([(now, done)])
        self._next_report = now + (0 if self._display else _SECONDS_BEFORE_LOGGING)
        self.advance(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._wipe()

    def _wipe(self) -> None:
        if self._display:
            self._display("")

    def advance(self, count: int = 1) -> None:
        """Note that more items are finished."""
        self._done += count
        now = monotonic()
        if self._done == self._total:
            self._wipe()
        elif now >= self._next_report:
            self._next_report = now + (_SECONDS_BETWEEN_REDRAWS if self._display else _SECONDS_BETWEEN_LOG_LINES)
            self._recent_counts.append((now, self._done))
            while now - self._recent_counts[1][0] > _RECENT_SECONDS:
                self._recent_counts.popleft()
            (self._display or log.info)(self._line(now))

    def _line(self, now: float) -> str:
        if self._total is None or self._done > self._total:
            return f"{self._stage} {self._items}, {self._done:,} so far"
        line = f"{self._stage} {self._done:,} of {self._total:,} {self._items}"
        since, done_then = self._recent_counts[0]
        if self._done == done_then or now - since < _SECONDS_BEFORE_ESTIMATING:
            return line
        seconds_left = (self._total - self._done) * (now - since) / (self._done - done_then)
        return f"{line}, about {_rough_duration(seconds_left)} left"


def tracked(stage: str, values: Iterable[Item], items: str) -> Iterator[Item]:
    """Yield the values, and count each as finished when the next is asked for."""
    with Progress(stage, len(values) if isinstance(values, Sized) else None, items) as progress:
        for value in values:
            yield value
            progress.advance()
