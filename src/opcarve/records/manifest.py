"""manifest.json: what a build folder holds, and how to call it."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

FORMAT = 1
FILE = "manifest.json"
KIND = "opcarve-build"
UNNAMED = "run"
"""The entry of a model that was given alone. No other entry may have this name."""

Tree = dict[str, Any]
"""How Python values map to buffers. One key: `tensor`, `number` or `size` with a name; `constant` with a value;
`float` with "nan", "inf" or "-inf"; `tuple` or `list` with trees; `dict` with pairs of a key and a tree."""


@dataclass(frozen=True)
class Port:
    name: str
    dtype: str
    shape: tuple[int | str | None, ...]
    """An input's dynamic axis is given by its name, and an output's by None."""
    mutated: bool = False
    default: int | None = None
    """The value that fills an input which the caller leaves out."""


@dataclass(frozen=True)
class DynamicAxis:
    """Its length is `scale * size + offset`, and axes with the same `slot` share that size."""

    name: str
    slot: int
    scale: int
    offset: int
    low: int
    high: int
    example: int


def interface_digest(document: Mapping[str, Any]) -> str:
    """A checksum of how a build is called. The library holds it too, so a wrong manifest cannot overrun a buffer."""
    interface = [document[key] for key in ("inputs", "outputs", "axes", "parameters", "result")]
    return f"{zlib.crc32(json.dumps(interface, sort_keys=True).encode()):08x}"
