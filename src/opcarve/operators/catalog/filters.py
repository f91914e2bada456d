"""Chooses operators by a part of their name."""

import re
from fnmatch import fnmatchcase


def name_matches(op: str, pattern: str) -> bool:
    """Return whether the pattern is a substring of the operator's name, ignoring case.

    A pattern with `*` or `?` must match the whole name, with or without its namespace and overload. One that ends in
    `.default` matches only the default overload.
    """
    op = op.lower()
    pattern = pattern.strip().lower().removeprefix("torch.ops.")
    pattern = re.sub(r"^(aten|prims?|quantized)\.", r"\1::", pattern)
    if pattern.endswith(".default"):
        pattern = pattern.removesuffix(".default")
        names = [op]
    elif "*" in pattern or "?" in pattern:
        names = [op, op.partition(".")[0]]
    else:
        return pattern in op
    return any(fnmatchcase(name, pattern) or fnmatchcase(name.partition("::")[2], pattern) for name in names)
