"""These functions print the titles, lines and tables that every command's output is made of.

Text that comes from a model, such as a module's name, is never read as markup or as an escape sequence.
"""

import re
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table

Field = tuple[str, str]
"""A field of a summary is a label and its text."""

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
"""This matches control characters but for tab and newline, and the surrogates of a file name that is not UTF-8."""
_PIPE_WIDTH = 10_000


def printable(text: str) -> str:
    """Return the text with each character that could steer a terminal replaced by its Python escape."""
    return _UNPRINTABLE.sub(lambda match: repr(match.group())[1:-1], text)


def console() -> Console:
    """Return a console on stdout. Piped output is not wrapped, so that it can be searched by line."""
    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else _PIPE_WIDTH)


def table(rows: Iterable[Sequence[object]], header: Sequence[str] = (), *, right: Sequence[int] = ()) -> Table:
    """Return a table without borders, in which the columns numbered in `right` are aligned to the right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    titles = header or [""] * max(map(len, cells), default=0)
    result = Table(box=None, show_header=bool(header), pad_edge=False, header_style="bold")
    for column, title in enumerate(titles):
        result.add_column(title, justify="right" if column in right else "left", overflow="fold")
    for row in cells:
        result.add_row(*row)
    return result


def print_line(text: str, style: str | None = None) -> None:
    """Print text without adding line breaks, so that a path or a command in it can be copied whole."""
    console().print(printable(text), style=style, soft_wrap=True)


def print_title(text: str) -> None:
    """Print one line in bold."""
    print_line(text, style="bold")


def print_indented(lines: Iterable[str]) -> None:
    """Print the lines that belong under a title."""
    print_line("\n".join(f"  {line}" for line in lines))


def print_summary(title: str, fields: Iterable[Field]) -> None:
    """Print a title, and under it a column of labels beside their texts."""
    print_title(title)
    console().print(table((f"  {label}", text) for label, text in fields))
