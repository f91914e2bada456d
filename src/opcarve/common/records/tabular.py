"""Shows any record as HTML tables in a notebook. A notebook asks the object itself, so this cannot be in `render`."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from html import escape
from typing import Any, NamedTuple

from opcarve.common.records.verdicts import Site, Verdict

MAX_ROWS = 200
_MAX_ITEMS_IN_A_CELL = 6
_MAX_UNFOLDED_ROWS = 25

_GetsTable = Callable[[Any], bool]
"""A rule that says whether a field's value gets a table of its own, and not a cell in its record's row."""


class _Table(NamedTuple):
    caption: str
    header: list[str]
    """The column names. It is empty for a table of names and values."""
    rows: list[list[Any]]


class Tabular:
    """A record with this base shows as tables in a notebook."""

    def _repr_html_(self) -> str:
        return "\n".join(_table_html(table) for table in _tables(self, type(self).__name__, "") if table.rows)


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record) if field.repr}


def _is_record(value: Any) -> bool:
    """Return whether a value is a dataclass that needs more than one cell."""
    return dataclasses.is_dataclass(value) and not isinstance(value, Site | Verdict)


def _holds_records(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_is_record, value.values()))
    if isinstance(value, tuple):
        return any(map(_is_record, value))
    return _is_record(value)


def _is_verdicts_by_target(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(member, Verdict) for member in value.values())


def _is_too_big_for_a_cell(value: Any) -> bool:
    return _holds_records(value) or (isinstance(value, Mapping) and not _is_verdicts_by_target(value))


def _cells(record: Any, gets_table: _GetsTable = _is_too_big_for_a_cell) -> dict[str, Any]:
    """Return a record's own cells by column name. Verdicts get a column for every target."""
    cells: dict[str, Any] = {}
    for name, value in _fields(record).items():
        if gets_table(value):
            continue
        if _is_verdicts_by_target(value):
            cells |= value
        else:
            cells[name] = value
    return cells


def _tables(value: Any, caption: str, prefix: str) -> Iterator[_Table]:
    """Yield the table of a record, a mapping or a tuple of records, and then those nested in it.

    `prefix` begins the captions of the nested tables.
    """
    if _is_record(value):
        yield _name_value_table(caption, _cells(value))
        yield from _nested_tables(value, prefix)
    elif not _holds_records(value):
        yield _name_value_table(caption, value)
    elif isinstance(value, Mapping):
        yield _row_table(caption, [{"": key, **_cells(record)} for key, record in value.items()])
        for key, record in value.items():
            yield from _nested_tables(record, f"{key}: ")
    else:
        # A table for every small mapping of every record would bury the list, so those stay in their rows.
        yield _row_table(caption, [_cells(record, _holds_records) for record in value])
        for record in value[:MAX_ROWS]:
            first_field = next(iter(_fields(record).values()))
            yield from _nested_tables(record, f"{first_field}: ", _holds_records)


def _nested_tables(record: Any, prefix: str, gets_table: _GetsTable = _is_too_big_for_a_cell) -> Iterator[_Table]:
    for name, value in _fields(record).items():
        if gets_table(value):
            yield from _tables(value, prefix + name, f"{prefix}{name}.")


def _name_value_table(caption: str, cells: Mapping[Any, Any]) -> _Table:
    """Return a table of two columns, without the values that would show as nothing."""
    return _Table(caption, [], [[name, cell] for name, cell in cells.items() if _text(cell)])


def _row_table(caption: str, rows: list[dict[str, Any]]) -> _Table:
    """Return a table with one row for every record, without the columns that would be empty."""
    header = list(dict.fromkeys(name for row in rows for name, cell in row.items() if _text(cell)))
    return _Table(caption, header, [[row.get(name) for name in header] for row in rows])


def _text(value: Any) -> str:
    """Return a value as the text of one cell."""
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
        case Site():
            return f"{value} {value.module}".rstrip()
        case Verdict():
            return f"{value.status}: {value.reason}" if value.reason else value.status
        case Mapping():
            texts = {key: _text(member) for key, member in value.items()}
            return "; ".join(f"{key}: {text}" for key, text in texts.items() if text)
        case tuple() | list():
            shown = ", ".join(map(_text, value[:_MAX_ITEMS_IN_A_CELL]))
            hidden = len(value) - _MAX_ITEMS_IN_A_CELL
            return f"{shown} and {hidden:,} more" if hidden > 0 else shown
    return str(value)


def _cell_html(tag: str, value: Any) -> str:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    side = "right" if is_number else "left"
    return f'<{tag} style="text-align:{side}">{escape(_text(value))}</{tag}>'


def _row_html(tag: str, cells: list[Any]) -> str:
    return f"<tr>{''.join(_cell_html(tag, cell) for cell in cells)}</tr>"


def _table_html(table: _Table) -> str:
    """Return a table that can be folded away. A long one starts folded, and is cut to `MAX_ROWS`."""
    head = f"<thead>{_row_html('th', table.header)}</thead>" if table.header else ""
    body = "".join(_row_html("td", row) for row in table.rows[:MAX_ROWS])
    caption = escape(table.caption)
    if len(table.rows) > MAX_ROWS:
        caption += f" (the first {MAX_ROWS} of {len(table.rows):,})"
    state = ' open=""' if len(table.rows) <= _MAX_UNFOLDED_ROWS else ""
    return f"<details{state}><summary><b>{caption}</b></summary><table>{head}<tbody>{body}</tbody></table></details>"
