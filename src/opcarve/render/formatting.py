"""These functions write counts, sizes, times and long lists in the same way for the terminal and for pages."""

from collections.abc import Iterable
from typing import Any

_BYTE_UNITS = {"GB": 1e9, "MB": 1e6, "kB": 1e3}
_ROUNDS_UP = 0.9995
"""From this share of a unit, three significant digits round to a whole one."""


def counted(number: int, noun: str) -> str:
    """Return the number with its noun, which takes an `s` unless the number is 1."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def byte_size(count: float) -> str:
    """Return a number of bytes in the largest decimal unit that it reaches, such as `90.4 MB`."""
    for unit, size in _BYTE_UNITS.items():
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def duration(milliseconds: float) -> str:
    """Return a time in seconds, milliseconds or microseconds, whichever suits its length."""
    if milliseconds >= 1000 * _ROUNDS_UP:
        return f"{milliseconds / 1000:.1f} s"
    if milliseconds >= _ROUNDS_UP:
        return f"{milliseconds:.3g} ms"
    return f"{milliseconds * 1000:.3g} µs"


def counter_text(value: Any) -> str:
    """Return the value of one of a compiler's counters, which is a number, a list or None."""
    if value is None:
        return "null"
    if isinstance(value, list):
        return f"{len(value):,} listed"
    return f"{value:,}".removesuffix(".0")


def abridged(items: Iterable[object], limit: int = 5) -> str:
    """Return the first few distinct operators or source lines, without `aten::`, and count the rest."""
    names = list(dict.fromkeys(str(item).removeprefix("aten::") for item in items))
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
