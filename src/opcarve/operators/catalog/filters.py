"""Choosing operators by a part of their name."""

import re
from fnmatch import fnmatchcase


def name_matches(op: str, pattern: str) -> bool:
    """A substring, or with `*` or `?` the whole name, with or without namespace and overload. Case is ignored."""
    op, pattern = op.lower(), pattern.strip().lower().removeprefix("torch.ops.")
    pattern = re.sub(r"^(aten|prims?|quantized)\.", r"\1::", pattern)
    if not pattern.endswith(".default") and not set(pattern) & set("*?"):
        return pattern in op
    names = [op] if pattern.endswith(".default") else [op, op.partition(".")[0]]
    pattern = pattern.removesuffix(".default")
    return any(fnmatchcase(name, pattern) or fnmatchcase(name.partition("::")[2], pattern) for name in names)
