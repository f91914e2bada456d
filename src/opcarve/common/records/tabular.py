"""A record as tables, for notebooks. They ask the object itself, so this cannot live above the records."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from html import escape
from typing import Any, NamedTuple

from opcarve.common.records.verdicts import Site, Verdict

MAX_ROWS = 200
_MOST_ITEMS = 6
_ROWS_LEFT_OPEN = 25


class _Table(NamedTuple):
    caption: str
    header: list[str]
    rows: list[list[Any]]


class Tabular:
    """A result that shows as tables in a notebook."""

    def _repr_html_(self) -> str:
        return "\n".join(_html(table) for table in _tables(self, type(self).__name__, "") if table.rows)


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record) if field.repr}


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, Site | Verdict)


def _holds_records(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_is_record, value.values()))
    return any(map(_is_record, value)) if isinstance(value, tuple) else _is_record(value)


def _is_support(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(each, Verdict) for each in value.values())


def _has_own_table(value: Any) -> bool:
    return _holds_records(value) or (isinstance(value, Mapping) and not _is_support(value))


def _cells(record: Any, apart: Callable[[Any], bool] = _has_own_table) -> dict[str, Any]:
    """Verdicts by target get a column each."""
    cells: dict[str, Any] = {}
    for name, value in _fields(record).items():
        if not apart(value):
            cells |= value if _is_support(value) else {name: value}
    return cells


def _tables(value: Any, caption: str, prefix: str) -> Iterator[_Table]:
    if _is_record(value):
        yield _Table(caption, [], [[name, cell] for name, cell in _cells(value).items() if _text(cell)])
        yield from _parts(value, prefix)
    elif not _holds_records(value):
        yield _Table(caption, [], [[key, each] for key, each in value.items() if _text(each)])
    elif isinstance(value, Mapping):
        yield _listing(caption, [{"": key, **_cells(each)} for key, each in value.items()])
        for key, each in value.items():
            yield from _parts(each, f"{key}: ")
    else:
        # A table for every small mapping of every entry would bury the list, so those stay in their rows.
        yield _listing(caption, [_cells(each, _holds_records) for each in value])
        for each in value[:MAX_ROWS]:
            yield from _parts(each, f"{next(iter(_fields(each).values()))}: ", _holds_records)


def _parts(record: Any, prefix: str, apart: Callable[[Any], bool] = _has_own_table) -> Iterator[_Table]:
    for name, part in _fields(record).items():
        if apart(part):
            yield from _tables(part, prefix + name, f"{prefix}{name}.")


def _listing(caption: str, rows: list[dict[str, Any]]) -> _Table:
    header = list(dict.fromkeys(name for row in rows for name, cell in row.items() if _text(cell)))
    return _Table(caption, header, [[row.get(name) for name in header] for row in rows])


def _text(value: Any) -> str:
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
            return "; ".join(f"{key}: {text}" for key, each in value.items() if (text := _text(each)))
        case tuple() | list():
            more = len(value) - _MOST_ITEMS
            return ", ".join(map(_text, value[:_MOST_ITEMS])) + (f" and {more:,} more" if more > 0 else "")
    return str(value)


def _cell(tag: str, value: Any) -> str:
    side = "right" if isinstance(value, int | float) and not isinstance(value, bool) else "left"
    return f'<{tag} style="text-align:{side}">{escape(_text(value))}</{tag}>'


def _html(table: _Table) -> str:
    head = f"<thead><tr>{''.join(_cell('th', name) for name in table.header)}</tr></thead>" if table.header else ""
    body = "".join(f"<tr>{''.join(_cell('td', each) for each in row)}</tr>" for row in table.rows[:MAX_ROWS])
    count = len(table.rows)
    caption = escape(table.caption) + (f" (the first {MAX_ROWS} of {count:,})" if count > MAX_ROWS else "")
    state = ' open=""' if count <= _ROWS_LEFT_OPEN else ""
    return f"<details{state}><summary><b>{caption}</b></summary><table>{head}<tbody>{body}</tbody></table></details>"
