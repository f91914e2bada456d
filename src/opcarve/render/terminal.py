"""What every command's terminal output shares. Names from a model are never read as markup or escapes."""

import re
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: repr(match.group())[1:-1], text)


def console() -> Console:
    """A console on stdout. Piped output is not wrapped, so that it can be searched by line."""
    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 10_000)


def table(rows: Iterable[Sequence[object]], header: Sequence[str] = (), *, right: Sequence[int] = ()) -> Table:
    """Aligned columns without borders; those numbered in `right` are set flush right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    grid = Table(box=None, show_header=bool(header), pad_edge=False, header_style="bold")
    for column in range(len(header) or max(map(len, cells), default=0)):
        title = header[column] if header else ""
        grid.add_column(title, justify="right" if column in right else "left", overflow="fold")
    for row in cells:
        grid.add_row(*row)
    return grid


def byte_size(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"
