"""A record as the JSON document that `--json` prints."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from typing import Any

FORMAT = 1


def plain(value: Any) -> Any:
    """Records as JSON values. JSON has no NaN or infinity, so those are null; `repr=False` fields are left out."""
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value) if field.repr}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def to_json(record: Any) -> str:
    return json.dumps({"format": FORMAT, **plain(record)}, indent=2)
