"""The values of any Arrow column as text, for JSON Lines and CSV."""

import base64
import json
import math
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

JSON = pa.json_(pa.large_string())
"""The type of a column whose values are JSON texts. Parquet has the same."""

_TEXT = pa.large_string()
_FORMULA = r"^([\t\r\n]|[\s\p{Z}]*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}])"
"""The start of a cell that a spreadsheet may run. In East Asian locales the full-width signs do that too."""
_NUMBER = r"^ *[+-]?[.,]?\d[\d.,]*([eE][+-]?\d+)?%?$"


def _as_text(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_as_text)


def to_json(value: Any) -> str:
    """Return a value as JSON on one line. NaN and the infinities become null, and bytes base64."""
    try:
        return _ENCODER.encode(value)
    except ValueError:
        return _ENCODER.encode(_finite(value))


def python_values(column: pa.ChunkedArray) -> list[Any]:
    """Return a column's values, with those of a JSON column parsed."""
    values: list[Any] = column.to_pylist()
    if isinstance(column.type, pa.JsonType):
        return [None if text is None else _parsed(text) for text in values]
    return values


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:  # Nothing checks that the JSON in a Parquet file is valid.
        return text


def _vectors_as_json(vectors: pa.ListArray) -> pa.Array:
    """Return lists of float32 as JSON, in the fewest digits that keep their bits, and far faster than Python."""
    offsets = vectors.offsets.to_numpy()
    floats = vectors.values[offsets[0] : offsets[-1]]  # A slice of a list array still has all the values.
    numbers = pc.if_else(pc.is_finite(floats), floats.cast(_TEXT), None).fill_null("null")
    lists = pa.ListArray.from_arrays(offsets - offsets[0], numbers)
    opening, closing, comma, nothing = (pa.scalar(text, _TEXT) for text in ("[", "]", ",", ""))
    texts = pc.binary_join_element_wise(opening, pc.binary_join(lists, comma), closing, nothing)
    return pc.if_else(vectors.is_valid(), texts, None)


def json_texts(column: pa.ChunkedArray) -> list[str]:
    """Return each value of a column as JSON."""
    if pa.types.is_list(column.type) and pa.types.is_float32(column.type.value_type):
        return [text or "null" for chunk in column.chunks for text in _vectors_as_json(chunk).to_pylist()]
    if pa.types.is_temporal(column.type):  # Python's own types have no nanoseconds.
        column = column.cast(_TEXT)
    return list(map(to_json, python_values(column)))


def without_formulas(texts: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Put an apostrophe before each text that a spreadsheet could take for a formula. A number is none."""
    is_formula = pc.and_not(pc.match_substring_regex(texts, _FORMULA), pc.match_substring_regex(texts, _NUMBER))
    return pc.if_else(is_formula, pc.utf8_replace_slice(texts, 0, 0, "'"), texts)


def csv_cells(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Return a column as pyarrow's CSV writer takes it: numbers as they are, and all else as harmless text."""
    kind = column.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return column
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return without_formulas(column)
    texts = (None if text == "null" else json.loads(text) if text[0] == '"' else text for text in json_texts(column))
    return without_formulas(pa.array([text and text.encode(errors="backslashreplace") for text in texts], _TEXT))
