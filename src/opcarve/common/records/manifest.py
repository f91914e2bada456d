"""manifest.json: what a build folder holds, and how to call it."""

import json
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from opcarve.errors import InputError

FORMAT = 3
"""Format 2 added `entries`, and format 3 the two words below in an output's shape. A build is written in the lowest
format that holds it, so that earlier releases read what they can run."""
FROM_DATA = "data"
"""An axis whose length depends on the data. The context owns such an output, and hands it over after the run."""
SOMETIMES = "sometimes"
"""An axis that the output has only at some sizes, as after `squeeze()`."""
FILE = "manifest.json"
KIND = "opcarve-build"
UNNAMED_ENTRY = "run"
"""The entry of a model that was given alone. No other entry may have this name."""
X86_LEVELS = {"x86-64-v2": 2, "x86-64-v3": 3, "x86-64-v4": 4}
"""As `cpu` names them, with the numbers that the C API has for them."""
_SIGNATURE = "inputs", "outputs", "axes", "parameters", "result"

Tree = dict[str, Any]
"""How Python values map to buffers. One key: `tensor`, `number` or `size` with a name; `constant` with a value;
`float` with "nan", "inf" or "-inf"; `tuple` or `list` with trees; `dict` with pairs of a key and a tree."""


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    shape: tuple[int | str | None, ...]
    """An input's dynamic axis is given by its name, and an output's by None, FROM_DATA or SOMETIMES."""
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

    def length_at(self, size: int) -> int:
        return self.scale * size + self.offset

    def size_at(self, length: int) -> int:
        return (length - self.offset) // self.scale


Signatures = Mapping[str, Mapping[str, Any]]
"""How each entry is called, as JSON has it."""


def qualified_name(entry: str, name: str) -> str:
    """An entry's input, output or axis as the whole build knows it: `encode.x:1`."""
    return name if entry == UNNAMED_ENTRY else f"{entry}.{name}"


def chosen_entry(label: str, entries: Collection[str], entry: str | None) -> str:
    """The entry that `--entry` names, which an only one need not. A model that was given alone has no `entries`."""
    names = ", ".join(entries)
    if entry is None and len(entries) > 1:
        raise InputError(f"{label} has several entries: {names}; choose one with --entry, or entry= in Python")
    if entry is not None and entry not in entries:
        raise InputError(
            f"{label} has no entry {entry!r}; " + (f"choose from {names}" if names else "leave out --entry")
        )
    return next(iter(entries), UNNAMED_ENTRY) if entry is None else entry


def signature_fields(signatures: Signatures) -> dict[str, Any]:
    """The fields of a manifest that say how the build is called. An only entry's also stand at the top."""
    only = next(iter(signatures.values())) if len(signatures) == 1 else {}
    sizes = [size for fields in signatures.values() for port in fields["outputs"] for size in port["shape"]]
    version = 3 if FROM_DATA in sizes or SOMETIMES in sizes else 1 if UNNAMED_ENTRY in signatures else 2
    return {"format": version, **only, **({} if UNNAMED_ENTRY in signatures else {"entries": signatures})}


def unaccepted_holes(document: Mapping[str, Any]) -> str | None:
    """Why a build from before holes were refused is no whole one, or None."""
    if not document.get("holes") or document.get("allow_holes"):
        return None
    return f"it refuses sizes within its range: {'; '.join(document['holes'])}"


def signatures_of(document: Mapping[str, Any]) -> Signatures:
    entries = document["entries"] if "entries" in document or document["format"] == 2 else {UNNAMED_ENTRY: document}
    return {name: {key: fields[key] for key in _SIGNATURE} for name, fields in entries.items()}


def interface_digest(signatures: Signatures) -> str:
    """A checksum of how a build is called. The library holds it too, so a wrong manifest cannot overrun a buffer."""
    interfaces = {name: [fields[key] for key in _SIGNATURE] for name, fields in signatures.items()}
    summed = interfaces[UNNAMED_ENTRY] if list(interfaces) == [UNNAMED_ENTRY] else interfaces
    return f"{zlib.crc32(json.dumps(summed, sort_keys=True).encode()):08x}"
