"""Numbers as people write sizes: 200kB, 1.5 MiB, 200,000, 2e5."""

import re
from decimal import Decimal

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_THOUSANDS = re.compile(r"(?<![\w.,])[1-9]\d{0,2}(?:[,'\s]\d{3})+(?![\d,])")
_SIZE = re.compile(r"\s*((?:\d[\d_]*\.?|\.\d)\d*(?:e\+?\d\d?)?)\s*([kmgt]i?)?(?:b|bytes?)?\s*", re.IGNORECASE)


def parse_size(text: str) -> float | None:
    """None if the text is no size."""
    match = _SIZE.fullmatch(_THOUSANDS.sub(lambda number: re.sub(r"\D", "", number[0]), text))
    return match and float(Decimal(match[1]) * _UNITS[(match[2] or "").lower()])
