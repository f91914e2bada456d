"""How a command ends: one message and an exit code, whatever stopped it."""

import io
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from opcarve.errors import InputError, OpcarveError

_STOPS = {signal.SIGINT: "interrupted", signal.SIGTERM: "terminated", signal.SIGHUP: "the terminal closed"}
_SIGNALLED = 128


def _prepare_streams() -> None:
    """A closed stream takes output in silence, and a letter that the locale lacks is escaped."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            setattr(sys, name, os.fdopen(number, "w" if number else "r", closefd=False))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@contextmanager
def _stoppable(received: list[signal.Signals]) -> Iterator[None]:
    """Every polite signal unwinds as Ctrl-C does, which removes drafts and ends workers."""

    def stop(number: int, _: object) -> None:
        received.append(signal.Signals(number))
        raise KeyboardInterrupt

    earlier = {each: signal.signal(each, stop) for each in _STOPS if signal.getsignal(each) != signal.SIG_IGN}
    try:
        yield
    finally:
        for each, handler in earlier.items():
            signal.signal(each, handler)


def _leave(code: int, message: str = "") -> NoReturn:
    from opcarve.render.terminal import printable

    for stream, text in ((sys.stdout, ""), (sys.stderr, message and f"opcarve: {printable(message)}\n")):
        try:
            stream.write(text)
            stream.flush()
        except OSError:
            with suppress(OSError):  # Or Python complains again as it flushes at exit.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(code)


def _system_failure(error: OSError) -> str:
    """What no command foresaw: a full disk under stdout or the temporary folder, or a path that the system refuses."""
    if error.filename is not None:
        return f"cannot use {str(error.filename)[:300]}: {error.strerror}; check the path and its permissions"
    return f"{error.strerror or error}; check the current folder, and that stdout and TMPDIR can be written"


def run_and_exit(command: Callable[[], object]) -> None:
    _prepare_streams()
    received: list[signal.Signals] = []
    try:
        with _stoppable(received):
            try:
                command()
            finally:
                sys.stdout.flush()
    except BaseException as error:
        # On its way up an interruption can turn into any other error, as it does inside an import.
        if received:
            _leave(_SIGNALLED + received[0], f"{_STOPS[received[0]]}; nothing is half-written")
        # Typer and Rich answer a closed pipe with 1, which here would mean "no".
        if isinstance(error.__context__ if isinstance(error, SystemExit) else error, BrokenPipeError):
            _leave(_SIGNALLED + signal.SIGPIPE)
        if isinstance(error, OpcarveError):
            _leave(error.exit_code, str(error))
        if isinstance(error, OSError):
            _leave(InputError.exit_code, _system_failure(error))
        if isinstance(error, MemoryError):
            _leave(InputError.exit_code, "there is not enough memory; use a smaller model or smaller sizes")
        raise
