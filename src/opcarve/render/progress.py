"""This module prints a command's log on stderr, and on a terminal one line of progress that is redrawn under it."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.control import Control
from rich.segment import ControlType

from opcarve.common.progress import showing_progress
from opcarve.render.terminal import printable

_WIPE = Control(ControlType.CARRIAGE_RETURN, (ControlType.ERASE_IN_LINE, 2))


class _LogAboveProgress(logging.StreamHandler):  # type: ignore[type-arg]
    """This handler wipes the line of progress before each record, and draws it again afterwards."""

    def __init__(self) -> None:
        super().__init__(sys.stderr)
        self._console = Console(file=self.stream, markup=False, highlight=False, emoji=False)
        self.can_redraw = self.stream.isatty() and self._console.is_interactive
        self._line = ""

    def show(self, line: str) -> None:
        assert self.lock
        with self.lock, self._console:
            if self._line:
                self._console.control(_WIPE)
            self._line = line
            if line:  # A line that wrapped could not be wiped.
                width = self._console.width - 1
                self._console.print(printable(line), end="", no_wrap=True, overflow="ellipsis", width=width)

    def emit(self, record: logging.LogRecord) -> None:
        if line := self._line:
            self.show("")
        super().emit(record)
        if line:
            self.show(line)


@contextmanager
def progress_on_stderr(verbose: bool) -> Iterator[None]:
    """Print opcarve's log and the progress of its stages for the length of the block."""
    log = logging.getLogger("opcarve")
    handler = _LogAboveProgress()
    log.addHandler(handler)
    log.setLevel(logging.DEBUG if verbose else logging.INFO)
    log.propagate = False
    try:
        with showing_progress(handler.show) if handler.can_redraw else nullcontext():
            yield
    finally:
        log.removeHandler(handler)
