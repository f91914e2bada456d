"""Answering a batch of rows as an Arrow table, in which a bad row has an error in place of its answer."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa

from opcarve.api.corpus.cells import JSON, to_json
from opcarve.api.corpus.inputs import MEDIA_SUFFIXES, Request, open_media
from opcarve.common.task_registry import Flag
from opcarve.errors import InputError, OpcarveError, listed
from opcarve.runtime.tasks.rows import RowMapper, Vector

ERROR_COLUMN = "error"

_SCALAR_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), object: JSON}
_REWORDINGS = (
    (re.compile(r"^in \w+ 0, "), ""),
    (re.compile(r"\b(text|picture|pair) 0\b"), r"the \1"),
    (re.compile(r" <_io\.[^>]*>"), ""),
)
"""A task's message numbers the row within its call, and may quote an open file's address, which differs in each run."""


def _arrow_type(kind: Any) -> pa.DataType:
    if isinstance(kind, Vector):
        return pa.list_(pa.float32())  # Many readers of Parquet fail on a null among lists of a fixed size.
    if isinstance(kind, list):
        return pa.list_(_arrow_type(kind[0]))
    if isinstance(kind, Mapping):
        return pa.struct([(name, _arrow_type(member)) for name, member in kind.items()])
    return _SCALAR_TYPES[kind]


def _arrow_array(values: Any, kind: Any) -> pa.Array:
    if isinstance(kind, Vector):
        offsets = np.arange(len(values) + 1, dtype=np.int32) * kind.width
        return pa.ListArray.from_arrays(offsets, np.ravel(values))
    return pa.array(map(to_json, values) if kind is object else values, _arrow_type(kind))


def answer_names(mapper: RowMapper, prefix: str, existing: Sequence[str], source: object) -> list[str]:
    """Return the names of the columns that are added to a table, or refuse if it has one of them already."""
    names = [prefix + name for name in (*mapper.columns, ERROR_COLUMN)]
    if taken := [repr(name) for name in names if name in existing]:
        raise InputError(f"{source} has {listed(taken)} among its columns already; give the new ones a --prefix")
    return names


def joined(table: pa.Table, answers: pa.Table, names: Sequence[str]) -> pa.Table:
    """Return a table with the columns of its answers after its own, under these names."""
    for name, column in zip(names, answers.columns, strict=True):
        table = table.append_column(name, column)
    return table


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if not isinstance(value, str):
        raise InputError(f"the value is of type {type(value).__name__}; give a string")
    return value


def _arguments(flag: Flag, values: list[Any], open_files: ExitStack) -> list[Any]:
    if flag in MEDIA_SUFFIXES:
        return [open_files.enter_context(open_media(value)) for value in values]
    return list(map(_as_text, values))


def _answer_rows(mapper: RowMapper, request: Request, rows: list[int]) -> Iterator[list[pa.Array]]:
    """Yield the answers to those rows that have one, in order, and note in the request why the others have none.

    A task refuses a whole call for one bad input, so a call that fails is halved until that input stands alone.
    """
    try:
        with ExitStack() as open_files:
            inputs = zip(mapper.inputs, request.columns, strict=False)
            arguments = [_arguments(flag, [values[row] for row in rows], open_files) for flag, values in inputs]
            answers = mapper.answer(*arguments)
    except OpcarveError as error:
        message = str(error)
    else:
        yield [_arrow_array(values, kind) for values, kind in zip(answers, mapper.columns.values(), strict=True)]
        return
    if len(rows) > 1:
        yield from _answer_rows(mapper, request, rows[: len(rows) // 2])
        yield from _answer_rows(mapper, request, rows[len(rows) // 2 :])
        return
    for pattern, replacement in _REWORDINGS:
        message = pattern.sub(replacement, message)
    request.errors[rows[0]] = message.encode(errors="backslashreplace").decode()


def answer(mapper: RowMapper, request: Request) -> pa.Table:
    """Return a row for each of the request's, with the task's columns and then `ERROR_COLUMN`."""
    errors = list(request.errors)
    for flag, values in zip(mapper.inputs, request.columns, strict=False):
        for row in (row for row, value in enumerate(values) if value is None):
            errors[row] = errors[row] or f"the row has no {flag.keyword}; fill it in, or leave the row out"
    readable = [row for row, error in enumerate(errors) if error is None]
    # Files are decoded one by one, so a bad one would waste the work on those before it.
    has_files = any(flag in MEDIA_SUFFIXES for flag in mapper.inputs[: len(request.columns)])
    calls = [[row] for row in readable] if has_files else [readable] if readable else []

    schema = pa.schema([(name, _arrow_type(kind)) for name, kind in mapper.columns.items()])
    parts = (arrays for rows in calls for arrays in _answer_rows(mapper, Request(request.columns, errors), rows))
    table = pa.Table.from_batches([pa.record_batch(arrays, schema=schema) for arrays in parts], schema)
    if any(errors):
        positions = count()
        table = table.take(pa.array([None if error else next(positions) for error in errors], pa.int64()))
    return table.combine_chunks().append_column(ERROR_COLUMN, pa.array(errors, pa.string()))
