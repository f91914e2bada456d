"""A conversation in the terminal: a prompt with line editing, and answers that Ctrl-C stops."""

import logging
import readline  # noqa: F401 - Importing it gives `input` line editing and the arrow keys' history.
import signal
import sys
from collections.abc import Callable
from functools import partial

from opcarve.errors import InputError
from opcarve.render.terminal import printable
from opcarve.runtime.tasks.base import Answerer, Listener

PROMPT = "> "


class _CtrlC(KeyboardInterrupt):
    """The user pressed Ctrl-C. A plain KeyboardInterrupt stands for another signal, which ends the program."""


class _Screen(logging.Handler):
    """The screen takes a model's text on stdout, and opcarve's notes and warnings on lines of their own on stderr."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.is_mid_line = False

    def write(self, piece: str) -> None:
        """Print a piece of text. Its escapes are shown even in a pipe, which may well lead back to the terminal."""
        if piece:
            self.is_mid_line = not piece.endswith("\n")
            sys.stdout.write(printable(piece))
            sys.stdout.flush()

    def end_line(self) -> None:
        if self.is_mid_line:
            self.write("\n")

    def note(self, message: str) -> None:
        self.end_line()
        sys.stderr.write(f"opcarve: {printable(message)}\n")
        sys.stderr.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self.note(record.getMessage())


def _was_stopped(work: Callable[[], None]) -> bool:
    """Do the work until Ctrl-C, and return whether that came. Further presses are ignored, so as not to end more."""

    def stop(_number: int, _frame: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        raise _CtrlC

    try:
        try:
            signal.signal(signal.SIGINT, stop)
            work()
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
    except _CtrlC:
        return True
    return False


def _take_turn(answer: Answerer, screen: _Screen) -> None:
    """Read a line and answer it. A line that is refused ends only its turn."""
    try:
        line = input(PROMPT)
        if line.strip():
            answer(line, Listener(text=screen.write, note=screen.note, shows_text=True))
    except UnicodeDecodeError:
        screen.note(f"that line is not in the terminal's encoding, {sys.stdin.encoding}; type it again")
    except InputError as error:
        screen.note(str(error))


def converse(answer: Answerer) -> None:
    """Answer each line that the user types, until Ctrl-D. Ctrl-C stops an answer, or discards a line."""
    screen = _Screen()
    screen.note("Ctrl-C stops a reply, and Ctrl-D ends the conversation")
    log = logging.getLogger("opcarve")
    log.addHandler(screen)
    earlier_handler = signal.getsignal(signal.SIGINT)
    try:
        while True:
            if _was_stopped(partial(_take_turn, answer, screen)):
                screen.is_mid_line = True  # The terminal has echoed ^C, or the prompt is still showing.
            screen.end_line()
    except EOFError:
        screen.write("\n")
    finally:
        signal.signal(signal.SIGINT, earlier_handler)
        log.removeHandler(screen)
