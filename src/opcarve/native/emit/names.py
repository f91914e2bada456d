"""Checks the names of a build and its entries. An entry's name becomes a C function, and a Python and a JS method."""

import keyword
import re
from collections.abc import Collection

from opcarve.errors import InputError
from opcarve.native.emit.interface import api_suffixes
from opcarve.runtime import Network

_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
_TAKEN_NAMES = re.compile(r"c|m|dl|rt|pthread|mq|sem|shm|math|std(int|bool|io|lib)|all|clean|install|test|oc(_.*)?")
"""The C library, CMake or the runtime already use these."""
_INTERNAL_SYMBOLS = re.compile(r"program(_v\d)?")
_JAVASCRIPT = re.compile(r"constructor|then|to(Locale)?String|toJSON|valueOf|hasOwnProperty|isPrototypeOf")
"""Every JavaScript object has these or is asked for them. One with `then` is taken for a promise."""


def check_build_name(name: str) -> None:
    """Raise InputError unless the name can be the prefix of a build's files and C symbols."""
    if not _IDENTIFIER.fullmatch(name):
        raise InputError(f"--name {name!r} is not a C identifier; use up to 64 letters, digits and underscores")
    if _TAKEN_NAMES.fullmatch(name.lower()):
        raise InputError(f"--name {name!r} clashes with a name that C, CMake or the runtime uses; choose another")


def _objection(name: str) -> str | None:
    """Return why an entry cannot have this name, or None if it can."""
    if not _IDENTIFIER.fullmatch(name):
        return "is not a C identifier of up to 64 characters that starts with a letter"
    if name.lower() in api_suffixes() or _INTERNAL_SYMBOLS.fullmatch(name):
        return "clashes with the C API"
    if hasattr(Network, name) or name in Network.__annotations__:
        return "clashes with an attribute of the loaded network"
    if keyword.iskeyword(name):
        return "is a keyword of Python"
    if _JAVASCRIPT.fullmatch(name):
        return "clashes with a method of JavaScript's objects"
    return None


def _alternative(name: str, taken: Collection[str]) -> str:
    """Return a similar name that an entry can have."""
    plain = re.sub(r"[^A-Za-z0-9_]+", "_", name).strip("_")[:48] or "entry"
    candidate = plain if plain[0].isalpha() else f"entry_{plain}"
    while _objection(candidate) or candidate in taken:
        candidate += "_step"
    return candidate


def check_entry_names(names: Collection[str]) -> None:
    """Raise InputError, with a name to use instead, unless every entry can have its name."""
    for name in names:
        if objection := _objection(name):
            raise InputError(f"the entry name {name!r} {objection}; call it {_alternative(name, names)!r}, for example")
