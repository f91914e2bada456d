"""manifest.json, which says what a build folder holds and how to call it. docs/formats.md lists its fields."""

import json
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ...errors import InputError

FILE = "manifest.json"
KIND = "opcarve-build"
FORMAT = 3
"""The highest format number. A build's number says which features its reader must know, and all three are in use:
1 for a model that was given alone, 2 for named entries, and 3 for `FROM_DATA` or `SOMETIMES` in an output's shape."""

FROM_DATA = "data"
"""In an output's shape, an axis whose length depends on the data. The context allocates such an output."""
SOMETIMES = "sometimes"
"""In an output's shape, an axis that exists only at some sizes, as after `squeeze()`."""
UNNAMED_ENTRY = "run"
"""The entry of a model that was given alone. No other entry may have this name."""
X86_LEVELS = {"x86-64-v2": 2, "x86-64-v3": 3, "x86-64-v4": 4}
"""The C API's number for each x86-64 level that `cpu` can name."""
_SIGNATURE_FIELDS = "inputs", "outputs", "axes", "parameters", "result"

Tree = dict[str, Any]
"""A tree says how a nested Python value maps to flat inputs or outputs. It has one key, which is its kind:

- `tensor`, `number` or `size`, with a name;
- `constant` with a value, or `float` with "nan", "inf" or "-inf";
- `tuple` or `list` with trees, or `dict` with pairs of a key and a tree.
"""

Signatures = Mapping[str, Mapping[str, Any]]
"""The inputs, outputs, axes, parameters and result of each entry, by the entry's name, as JSON values."""


@dataclass(frozen=True)
class TensorSpec:
    """The name, dtype and shape of one input or output of an entry."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...]
    """A dynamic axis appears as its name in an input, and as None, `FROM_DATA` or `SOMETIMES` in an output."""
    mutated: bool = False
    """Whether the model writes to this input."""
    default: int | None = None
    """The value that fills this input if the caller leaves it out, or None if it is required."""

    def shape_at(self, lengths: Mapping[str, int]) -> tuple[int, ...]:
        """Return an input's shape, given the lengths of its dynamic axes by name."""
        return tuple(lengths[axis] if isinstance(axis, str) else axis or 0 for axis in self.shape)


@dataclass(frozen=True)
class DynamicAxis:
    """An axis whose length is `scale * size + offset`, from `low` to `high`. Axes with one `slot` share that size."""

    name: str
    """`INPUT:AXIS`, such as `input_ids:1`, or the bare name of an integer argument that is a size."""
    slot: int
    scale: int
    offset: int
    low: int
    high: int
    example: int
    """The length in the example inputs, which a new context starts with."""

    def length_at(self, size: int) -> int:
        """Return the axis's length when its slot has this size."""
        return self.scale * size + self.offset

    def size_at(self, length: int) -> int:
        """Return the slot's size when the axis has this length, rounded down."""
        return (length - self.offset) // self.scale


def is_size_input(axis_name: str) -> bool:
    """Return whether a dynamic axis is an integer argument of the model, and not an axis of a tensor."""
    return ":" not in axis_name


def qualified_name(entry: str, name: str) -> str:
    """Return the name by which the whole build knows an entry's input, output or axis, such as `encode.x:1`."""
    return name if entry == UNNAMED_ENTRY else f"{entry}.{name}"


def chosen_entry(label: str, entries: Collection[str], entry: str | None) -> str:
    """Return the entry that `--entry` names, or the only one. `entries` is empty for a model that was given alone."""
    names = ", ".join(entries)
    if entry is None:
        if len(entries) > 1:
            raise InputError(f"{label} has several entries: {names}; choose one with --entry, or entry= in Python")
        return next(iter(entries), UNNAMED_ENTRY)
    if entry not in entries:
        remedy = f"choose from {names}" if names else "leave out --entry"
        raise InputError(f"{label} has no entry {entry!r}; {remedy}")
    return entry


def _format_for(signatures: Signatures) -> int:
    outputs = [output for signature in signatures.values() for output in signature["outputs"]]
    if any(FROM_DATA in output["shape"] or SOMETIMES in output["shape"] for output in outputs):
        return 3
    return 1 if UNNAMED_ENTRY in signatures else 2


def signature_fields(signatures: Signatures) -> dict[str, Any]:
    """Return the fields of a manifest that say how the build is called, with the format number that they need.

    Named entries go under `entries`. The signature of an only entry, named or not, stands at the top.
    """
    fields: dict[str, Any] = {"format": _format_for(signatures)}
    if len(signatures) == 1:
        fields.update(next(iter(signatures.values())))
    if UNNAMED_ENTRY not in signatures:
        fields["entries"] = signatures
    return fields


def signatures_of(manifest: Mapping[str, Any]) -> Signatures:
    """Return the signatures that `signature_fields` put in a manifest."""
    entries = manifest.get("entries", {UNNAMED_ENTRY: manifest})
    return {name: {key: fields[key] for key in _SIGNATURE_FIELDS} for name, fields in entries.items()}


def unaccepted_holes(manifest: Mapping[str, Any]) -> str | None:
    """Describe the holes of a build that was made without `--allow-holes`, or return None if it has none."""
    if not manifest.get("holes") or manifest["allow_holes"]:
        return None
    return f"it refuses sizes within its range: {'; '.join(manifest['holes'])}"


def interface_digest(signatures: Signatures) -> str:
    """Return a checksum of how a build is called. The library holds it too, so that a wrong manifest is noticed."""
    interfaces = {name: [fields[key] for key in _SIGNATURE_FIELDS] for name, fields in signatures.items()}
    described = interfaces[UNNAMED_ENTRY] if list(interfaces) == [UNNAMED_ENTRY] else interfaces
    return f"{zlib.crc32(json.dumps(described, sort_keys=True).encode()):08x}"
