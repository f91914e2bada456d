"""This module ends every command with one message and an exit code, whatever stopped it."""

import io
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn, TextIO

from opcarve.errors import InputError, OpcarveError

_STOP_SIGNALS = {signal.SIGINT: "interrupted", signal.SIGTERM: "terminated", signal.SIGHUP: "the terminal closed"}
_SIGNAL_EXIT_BASE = 128
"""A shell reports a process that a signal ended by this number plus the signal's."""
_LONGEST_QUOTED_PATH = 300


def _prepare_streams() -> None:
    """Put /dev/null behind each standard stream that is closed, and make stdout escape what the locale lacks."""
    for descriptor, (name, mode) in enumerate([("stdin", "r"), ("stdout", "w"), ("stderr", "w")]):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            setattr(sys, name, os.fdopen(descriptor, mode, closefd=False))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@contextmanager
def _signals_as_interrupts(received: list[signal.Signals]) -> Iterator[None]:
    """Note each stop signal in `received`, and unwind as Ctrl-C does, which removes drafts and ends workers."""

    def interrupt(number: int, _frame: object) -> None:
        received.append(signal.Signals(number))
        raise KeyboardInterrupt

    # A signal that the caller ignores, as nohup does SIGHUP, stays ignored.
    handled = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    earlier_handlers = {number: signal.signal(number, interrupt) for number in handled}
    try:
        yield
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)


def _flush_or_discard(stream: TextIO, last_text: str = "") -> None:
    try:
        stream.write(last_text)
        stream.flush()
    except OSError:
        # Python flushes the stream again as it exits, and would complain of the same failure.
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _exit(code: int, message: str = "") -> NoReturn:
    from opcarve.render.terminal import printable

    _flush_or_discard(sys.stdout)
    _flush_or_discard(sys.stderr, f"opcarve: {printable(message)}\n" if message else "")
    sys.exit(code)


def _os_error_message(error: OSError) -> str:
    """Return a message for what no command foresaw, such as a full disk or a path that the system refuses."""
    if error.filename is not None:
        path = str(error.filename)[:_LONGEST_QUOTED_PATH]
        return f"cannot use {path}: {error.strerror}; check the path and its permissions"
    return f"{error.strerror or error}; check the current folder, and that stdout and TMPDIR can be written"


def _is_closed_pipe(error: BaseException) -> bool:
    """Return whether stdout's reader has gone. Typer and Rich then exit with 1, which here would mean "no"."""
    cause = error.__context__ if isinstance(error, SystemExit) else error
    return isinstance(cause, BrokenPipeError)


def run_and_exit(command: Callable[[], object]) -> None:
    """Run a command. Only an error that is opcarve's own fault gets a traceback."""
    _prepare_streams()
    received: list[signal.Signals] = []
    try:
        with _signals_as_interrupts(received):
            try:
                command()
            finally:
                sys.stdout.flush()
    except BaseException as error:
        # On its way up, an interrupt can turn into any other error, as it does inside an import.
        if received:
            _exit(_SIGNAL_EXIT_BASE + received[0], f"{_STOP_SIGNALS[received[0]]}; nothing is half-written")
        if _is_closed_pipe(error):
            _exit(_SIGNAL_EXIT_BASE + signal.SIGPIPE)
        if isinstance(error, OpcarveError):
            _exit(error.exit_code, str(error))
        if isinstance(error, OSError):
            _exit(InputError.exit_code, _os_error_message(error))
        if isinstance(error, MemoryError):
            _exit(InputError.exit_code, "there is not enough memory; use a smaller model or smaller sizes")
        raise
