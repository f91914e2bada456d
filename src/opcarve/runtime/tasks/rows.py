"""How a task answers the rows of a corpus. It is plain data and functions, so that no task needs pyarrow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...common.task_registry import Flag
from ..arrays import Array


@dataclass(frozen=True)
class Vector:
    """The type of a column that has `width` floats in every row. Its values come as one float32 matrix."""

    width: int


@dataclass(frozen=True, kw_only=True)
class RowMapper:
    """A row mapper turns columns of raw inputs into columns of answers, under flags that have been checked."""

    inputs: tuple[Flag, ...]
    """What each `--column` holds, in order. Only the first is required."""
    columns: Mapping[str, Any]
    """The type of each column of answers: `str`, `int`, `float`, a `Vector`, `[TYPE]` for a list, `{NAME: TYPE}` for a
    record, or `object` for any JSON value."""
    answer: Callable[..., Sequence[Sequence[Any] | Array]]
    """This takes a list for each input, and returns the values of each column. Files are open in binary mode."""
    batch_rows: int = 256
    """How many rows are worth computing together. It is also the most that a killed job loses."""
    resolved_flags: Mapping[str, Any] = field(default_factory=dict)
    """The flags that named a file, with its content in its place, so that they mean the same on any machine."""
