"""Parses numbers as people write sizes: 200kB, 1.5 MiB, 200,000, 2e5."""

import re
from decimal import Decimal

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_GROUPED_DIGITS = re.compile(r"(?<![\w.,])[1-9]\d{0,2}(?:[,'\s]\d{3})+(?![\d,])")
"""A whole number with commas, apostrophes or spaces between its thousands."""
_SIZE = re.compile(
    r"\s*(?P<number>(?:\d[\d_]*\.?|\.\d)\d*(?:e\+?\d\d?)?)\s*(?P<unit>[kmgt]i?)?(?:b|bytes?)?\s*", re.IGNORECASE
)


def parse_size(text: str) -> float | None:
    """Return the number that the text stands for, or None if it is not a size."""
    ungrouped = _GROUPED_DIGITS.sub(lambda grouped: re.sub(r"\D", "", grouped[0]), text)
    match = _SIZE.fullmatch(ungrouped)
    if match is None:
        return None
    unit = (match["unit"] or "").lower()
    return float(Decimal(match["number"]) * _UNITS[unit])
