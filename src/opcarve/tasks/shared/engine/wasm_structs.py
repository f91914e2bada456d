"""Where the fields of the engine's structs lie in WebAssembly, whose pointers and sizes have four bytes.

The fields are those of Python's binding. NAME.js reads and writes by these layouts, and NAME.c asserts each of them.
"""

import ctypes
from dataclasses import dataclass
from typing import Any

from opcarve.runtime.tasks.engine.structs import Bias, Limits, Options, Prompt, ReplyView, TokenTexts

_STRUCTS = {
    "generate_options": Options,
    "bias": Bias,
    "token_texts": TokenTexts,
    "prompt": Prompt,
    "reply": ReplyView,
    "limits": Limits,
}
_NUMBER_TYPES = {
    ctypes.c_bool: "Uint8",
    ctypes.c_int: "Int32",
    ctypes.c_int64: "BigInt64",
    ctypes.c_float: "Float32",
    ctypes.c_double: "Float64",
}
_POINTER_BYTES = 4


@dataclass(frozen=True, kw_only=True)
class Field:
    """One field of a struct in a WebAssembly module's memory."""

    name: str
    view_type: str
    """What follows `get` and `set` in the names of the methods of JavaScript's DataView that access it."""
    offset: int
    size: int


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The fields of a struct, and its size in bytes."""

    fields: list[Field]
    size: int


def _view_type_and_size(name: str, c_type: Any) -> tuple[str, int]:
    if name == "seed":  # On a 64-bit machine, ctypes has one class for both uint64_t and size_t.
        return "BigUint64", ctypes.sizeof(c_type)
    if c_type in _NUMBER_TYPES:
        return _NUMBER_TYPES[c_type], ctypes.sizeof(c_type)
    return "Uint32", _POINTER_BYTES


def _layout(struct: Any) -> Layout:
    """Lay a struct out as C does: each field at a multiple of its size, and the whole at one of the largest's."""
    fields, end = [], 0
    for name, c_type in struct._fields_:
        view_type, size = _view_type_and_size(name, c_type)
        fields.append(Field(name=name, view_type=view_type, offset=end + -end % size, size=size))
        end = fields[-1].offset + size
    return Layout(fields=fields, size=end + -end % max(field.size for field in fields))


WASM_LAYOUTS = {name: _layout(struct) for name, struct in _STRUCTS.items()}
"""The layout of each struct, by what follows `NAME_` in its name."""
