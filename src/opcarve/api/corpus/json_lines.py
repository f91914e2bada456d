"""Reading JSON Lines. A key gets an Arrow type only if that holds all its values exactly, and else stays JSON."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from opcarve.api.corpus.cells import JSON, to_json
from opcarve.api.corpus.readers import MAX_COLUMNS, TEXT, Record, RecordCorpus, escaped, read_lines
from opcarve.errors import InputError

_SCALAR_TYPES = {str: TEXT, bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
_QUOTED_CHARACTERS = 200
_DECODER = json.JSONDecoder(strict=False, parse_constant=lambda _name: None)  # Python writes NaN for a missing value.


class _LongInteger:
    """The kind of the integers that fit int64, and that a float would round."""


def _kind(value: Any) -> type:
    if type(value) is int and abs(value) > 2**53:
        return _LongInteger if -(2**63) <= value < 2**63 else object
    return type(value)


def _scalar_type(kinds: set[type]) -> pa.DataType | None:
    """Return the type that holds values of all these kinds, or None if there is none."""
    kinds = kinds - {type(None)} or {str}
    if kinds <= {int, _LongInteger}:
        return pa.int64()
    if kinds == {int, float}:
        return pa.float64()
    return _SCALAR_TYPES.get(kinds.pop()) if len(kinds) == 1 else None


class _Kinds:
    """The kinds of the values that one key has had, and of the items in those that were lists."""

    def __init__(self) -> None:
        self._values: set[type] = set()
        self._items: set[type] = set()

    def add(self, value: Any) -> None:
        self._values.add(_kind(value))
        if isinstance(value, list):
            self._items.update(map(_kind, value))

    def arrow_type(self) -> pa.DataType:
        if self._values - {type(None)} == {list}:
            item_type = _scalar_type(self._items)
            return JSON if item_type is None else pa.list_(item_type)
        return _scalar_type(self._values) or JSON


def _as_json(value: Any) -> str | None:
    return None if value is None else to_json(value)


class JsonLinesCorpus(RecordCorpus):
    """The objects on the lines of a file. Its columns are the keys of them all, in the order of their first use."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.row_count = 0
        kinds: dict[str, _Kinds] = defaultdict(_Kinds)
        for row, error in self._objects():
            if error and not self.row_count and self._is_one_document():
                raise InputError(f"{path} is one JSON document; give JSON Lines, as `jq -c '.[]'` makes of an array")
            self.row_count += 1
            for key, value in row.items():
                kinds[key].add(value)
            if len(kinds) > MAX_COLUMNS:
                raise InputError(f"{path} is past the limit of {MAX_COLUMNS:,} distinct keys; leave some out")
        if self.row_count and not kinds:
            raise InputError(f'no line of {path} holds a JSON object; write each row as {{"text": "..."}}')
        self._keys = list(kinds)
        self.schema = pa.schema([(escaped(key), kinds[key].arrow_type()) for key in self._keys])

    def _is_one_document(self) -> bool:
        first_line = next(filter(None, map(str.strip, read_lines(self.path))))
        return first_line.startswith("[") or first_line == "{"

    def _objects(self) -> Iterator[tuple[dict[str, Any], str | None]]:
        for number, line in enumerate(map(str.strip, read_lines(self.path)), 1):
            if not line:
                continue
            try:
                row = _DECODER.decode(line)
            except (ValueError, RecursionError):
                row = None
            if isinstance(row, dict):
                yield row, None
            else:
                yield {}, f"line {number} is no JSON object; correct it: {escaped(line[:_QUOTED_CHARACTERS])}"

    def records(self) -> Iterator[Record]:
        converters: list[Callable[[Any], Any]] = [
            _as_json if field.type == JSON else lambda value: value for field in self.schema
        ]
        for row, error in self._objects():
            yield [convert(row.get(key)) for key, convert in zip(self._keys, converters, strict=True)], error
