"""Printing a task's answers and its progress in the terminal."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opcarve.common.records.run import RunResult
from opcarve.render.terminal import console, printable, table
from opcarve.runtime.tasks.base import Listener

SHOWN_ELEMENTS = 6
SHOWN_LABELS = 5


def _print_piece(piece: str) -> None:
    """Print a piece of a model's text, without the control characters by which it could steer a terminal."""
    if sys.stdout.isatty():
        piece = "".join(character if character in "\n\t" else printable(character) for character in piece)
    sys.stdout.write(piece)
    sys.stdout.flush()


def _print_progress(share: float) -> None:
    """Show the share that is done, or wipe it once that is all."""
    sys.stderr.write(f"\r{share:4.0%}" if share < 1 else "\r    \r")
    sys.stderr.flush()


@contextmanager
def listening(as_json: bool) -> Iterator[Listener]:
    """Yield a listener that prints text as it comes, unless JSON is wanted, and progress where no text is showing.

    Its notes come last, so that they break into no line of the text.
    """
    last_piece = "\n"
    shows_progress = False

    def wipe_progress() -> None:
        nonlocal shows_progress
        if shows_progress:
            _print_progress(1)
        shows_progress = False

    def on_text(piece: str) -> None:
        nonlocal last_piece
        if piece and not as_json:
            last_piece = piece
            wipe_progress()
            _print_piece(piece)

    def on_progress(done: float, total: float) -> None:
        nonlocal shows_progress
        would_overwrite_text = last_piece != "\n" and sys.stdout.isatty()
        if sys.stderr.isatty() and not would_overwrite_text:
            shows_progress = True
            _print_progress(done / total)

    notes: list[str] = []
    try:
        yield Listener(text=on_text, shows_text=not as_json, progress=on_progress, note=notes.append)
    finally:
        wipe_progress()
        if not last_piece.endswith("\n"):
            _print_piece("\n")
        for note in dict.fromkeys(notes):
            sys.stderr.write(f"opcarve: {printable(note)}\n")


def _is_vector(answer: Any) -> bool:
    return isinstance(answer, list) and all(isinstance(element, float) for element in answer)


def _is_ranking(answer: Any) -> bool:
    return isinstance(answer, list) and all(
        isinstance(item, dict) and item.keys() == {"label", "score"} for item in answer
    )


def print_answers(result: RunResult) -> None:
    """Print each answer as suits its form. Text is left out, because it has been printed as it came."""
    for index, answer in enumerate(result.answers):
        if _is_vector(answer):
            first = " ".join(f"{element:.5g}" for element in answer[:SHOWN_ELEMENTS])
            console().print(f"float32[{len(answer)}]  {first}{' ...' if len(answer) > SHOWN_ELEMENTS else ''}")
        elif _is_ranking(answer):
            if index:
                console().print()
            rows = [(f"{item['score']:.4f}", item["label"]) for item in answer[:SHOWN_LABELS]]
            console().print(table(rows, right=(0,)))
        elif not isinstance(answer, str):
            _print_piece(json.dumps(answer, ensure_ascii=False) + "\n")
