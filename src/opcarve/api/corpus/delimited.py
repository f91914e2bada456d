"""Reading CSV as spreadsheets and people save it. Every cell stays the text that it was, so `007` is not 7.

Python's reader is used, and not pyarrow's, because it lets a row with a stray quote or byte fail alone.
"""

import csv
import logging
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from opcarve.api.corpus.inputs import matching_columns
from opcarve.api.corpus.readers import MAX_COLUMNS, MAX_LINE_CHARACTERS, TEXT, Record, RecordCorpus, escaped, read_lines
from opcarve.errors import InputError

log = logging.getLogger(__name__)

_DELIMITERS = (",", "\t", ";", "|")
_NO_DELIMITER = "\ud800"
"""No decoded file has this character, so it keeps whole the lines of a file with one column."""
_EXCEL_DELIMITER_LINE = re.compile(r'"?sep=([^\r\n"])"?\W*', re.IGNORECASE)
_SAMPLE_LINES = 200
_MAX_TITLE_ROWS = 20

_Row = tuple[list[str], str | None]


class _Dialect(NamedTuple):
    delimiter: str
    skips_spaces: bool = False
    """Whether a space follows each delimiter, as when the file was typed."""


def _parse(lines: Iterable[str], dialect: _Dialect) -> Iterator[_Row]:
    """Yield the rows that are not blank. A quote that is never closed spoils its own line, and no later one."""
    source = iter(lines)
    consumed: list[str] = []
    to_read_again: deque[str] = deque()

    def feed() -> Iterator[str]:
        while (line := to_read_again.popleft() if to_read_again else next(source, None)) is not None:
            consumed.append(line)
            yield line

    while True:
        try:
            reader = csv.reader(feed(), delimiter=dialect.delimiter, skipinitialspace=dialect.skips_spaces, strict=True)
            for cells in reader:
                consumed.clear()
                if any(map(str.strip, cells)):
                    yield cells, None
            return
        except csv.Error:
            cells = consumed[0].rstrip("\r\n").split(dialect.delimiter)
            to_read_again.extendleft(reversed(consumed[1:]))
            consumed.clear()
            is_plain_text = dialect.delimiter == "\t"  # Many programs write TSV without quoting anything.
            yield cells, None if is_plain_text else "the row has a stray quote; quote its cell, and double that quote"


def _filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _used_width(cells: Sequence[str]) -> int:
    """Return the number of cells up to the last that is not blank."""
    return next((width for width in range(len(cells), 0, -1) if cells[width - 1].strip()), 0)


def _header_index(rows: Sequence[list[str]], column: str) -> int | None:
    """Return which of the first rows names the column. Any rows above it must be titles, which have fewer cells."""
    for index, cells in enumerate(rows[: _MAX_TITLE_ROWS + 1]):
        is_below_titles = all(_filled(above) < _filled(cells) for above in rows[:index])
        if is_below_titles and matching_columns([cell.strip() for cell in cells], column):
            return index
    return None


def _find_layout(sample: list[str], delimiters: Sequence[str], column: str) -> tuple[_Dialect, int]:
    """Return the dialect of a file that starts with these lines, and how many rows stand above its header.

    The best delimiter gives a header that has the column and others, and the most rows that are as wide as it.
    """
    candidates = []
    for delimiter in delimiters:
        rows = [cells for cells, _ in _parse(sample, _Dialect(delimiter, skips_spaces=True))] or [[]]
        index = _header_index(rows, column)
        header, *body = rows[index or 0 :]
        fitting_rows = sum(len(cells) == len(header) for cells in body)
        candidates.append(((index is not None, len(header) > 1, fitting_rows, len(header)), delimiter, index or 0))
    (_, has_several_columns, _, _), delimiter, index = max(candidates, key=lambda candidate: candidate[0])
    if not has_several_columns:
        return _Dialect(_NO_DELIMITER), index
    header, _ = next(islice(_parse(sample, _Dialect(delimiter)), index, None), ([], None))
    return _Dialect(delimiter, all(cell.startswith(" ") for cell in header[1:] if cell)), index


def _column_names(header: Sequence[str]) -> list[str]:
    """Return a distinct name for each cell of a header. An empty or repeated one gets its column's number."""
    names = [escaped(cell.strip()) for cell in header]
    counts = Counter(names)
    return [
        name if name and counts[name] == 1 else f"{name or 'column'}_{number}" for number, name in enumerate(names, 1)
    ]


class DelimitedCorpus(RecordCorpus):
    """The rows of a CSV or TSV file with a header, in which `column` is looked for."""

    def __init__(self, path: Path, column: str) -> None:
        self.path = path
        sample = list(islice(self._lines(skipped=0), _SAMPLE_LINES))
        declared = _EXCEL_DELIMITER_LINE.fullmatch(sample[0]) if sample else None
        self._skipped_lines = 1 if declared else 0
        delimiters = [declared[1]] if declared else _DELIMITERS
        self._dialect, self._title_rows = _find_layout(sample[self._skipped_lines :], delimiters, column)
        if self._title_rows:
            log.warning("passing over the rows above the header of %s: %d", path, self._title_rows)

        rows = self._rows()
        header, _ = next(rows, ([], None))
        if len(header) > MAX_COLUMNS:
            raise InputError(f"{path} is past the limit of {MAX_COLUMNS:,} columns; leave some out")
        width = _used_width(header)  # A spreadsheet saves the empty columns that were once touched.
        self.row_count = 0
        for cells, _ in rows:
            self.row_count += 1
            if width < len(header):
                width = max(width, _used_width(cells[: len(header)]))
        self.schema = pa.schema([(name, TEXT) for name in _column_names(header[:width])])

    def _lines(self, skipped: int) -> Iterator[str]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))  # The default is 131,072 characters.
        return islice(read_lines(self.path), skipped, None)

    def _rows(self) -> Iterator[_Row]:
        """Yield the header, and the rows below it."""
        return islice(_parse(self._lines(self._skipped_lines), self._dialect), self._title_rows, None)

    def records(self) -> Iterator[Record]:
        width = len(self.schema)
        for cells, error in islice(self._rows(), 1, None):
            if len(cells) == width:
                yield cells, error
            elif (used := _used_width(cells)) > width:
                surplus = self._dialect.delimiter.join(cells[width - 1 : used])
                too_wide = f"the row has {used} cells and the header {width}; quote each cell that holds the separator"
                yield [*cells[: width - 1], surplus], error or too_wide
            else:
                yield [*cells, *[None] * width][:width], error
