"""This module writes a record as the JSON document that `--json` prints."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from typing import Any

FORMAT = 1


def json_value(value: Any) -> Any:
    """Return a record, or any part of one, as JSON's own types.

    Fields declared with `repr=False` are left out. NaN and the infinities become null, since JSON has none.
    """
    if dataclasses.is_dataclass(value):
        return {field.name: json_value(getattr(value, field.name)) for field in dataclasses.fields(value) if field.repr}
    if isinstance(value, Mapping):
        return {str(key): json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value


def to_json(record: Any) -> str:
    """Return the record's document, whose first field is the version of its format."""
    return json.dumps({"format": FORMAT, **json_value(record)}, indent=2)
