"""A task's answers in the terminal, and its progress."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from opcarve.common.records.run import RunResult
from opcarve.render.terminal import console, printable, table
from opcarve.runtime.tasks.base import Listener

SHOWN_ELEMENTS = 6
SHOWN_LABELS = 5


def _print_piece(piece: str) -> None:
    """A model's text may not steer the terminal."""
    if sys.stdout.isatty():
        piece = "".join(each if each in "\n\t" else printable(each) for each in piece)
    sys.stdout.write(piece)
    sys.stdout.flush()


def _print_progress(share: float) -> None:
    """It is wiped once the work is whole."""
    sys.stderr.write(f"\r{share:4.0%}" if share < 1 else "\r    \r")
    sys.stderr.flush()


@contextmanager
def listening(as_json: bool) -> Iterator[Listener]:
    """Text prints as it comes, unless JSON is wanted. Progress shows on a terminal where no text does."""
    last_piece, is_showing = "\n", False

    def wipe_progress() -> None:
        nonlocal is_showing
        if is_showing:
            _print_progress(1)
        is_showing = False

    def on_text(piece: str) -> None:
        nonlocal last_piece
        if piece and not as_json:
            last_piece = piece
            wipe_progress()
            _print_piece(piece)

    def on_progress(done: float, total: float) -> None:
        nonlocal is_showing
        if sys.stderr.isatty() and not (last_piece != "\n" and sys.stdout.isatty()):
            is_showing = True
            _print_progress(done / total)

    try:
        yield Listener(text=on_text, progress=on_progress)
    finally:
        wipe_progress()
        if not last_piece.endswith("\n"):
            _print_piece("\n")


def print_answers(result: RunResult) -> None:
    """The answers that are not text, which has been printed as it came."""
    for place, answer in enumerate(result.answers):
        if result.task == "embed":
            first = " ".join(f"{element:.5g}" for element in answer[:SHOWN_ELEMENTS])
            console().print(f"float32[{len(answer)}]  {first}{' ...' if len(answer) > SHOWN_ELEMENTS else ''}")
        elif result.task == "classify":
            rows = [(f"{each['score']:.4f}", each["label"]) for each in answer[:SHOWN_LABELS]]
            console().print(*([""] if place else []), table(rows, right=(0,)))
