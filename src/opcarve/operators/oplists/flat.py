"""Reads a flat list of PyTorch operator names: one a line, separated by commas or spaces, or a YAML or JSON list."""

import re
from collections.abc import Iterator

from opcarve.errors import InputError
from opcarve.operators.oplists.lists import ListEntry, OpList
from opcarve.operators.oplists.names import torch_names

_MAX_NAMES = 100_000
_COLUMN_HEADINGS = ("name", "names", "op", "ops", "operator", "operators")
_COMMENT_OR_ARGUMENTS = re.compile(r"#|//|\(")
_WORD = re.compile(r"""[^\s,;"'\[\]\u2018\u2019\u201c\u201d]+""")


def _words(text: str) -> Iterator[tuple[int, str]]:
    """Yield each name with its line number. Of a whole schema, only the name counts."""
    for line_number, line in enumerate(text.split("\n"), 1):
        names = _COMMENT_OR_ARGUMENTS.split(line, maxsplit=1)[0]
        for match in _WORD.finditer(names):
            if match[0].strip("-."):  # YAML's dashes and dots are no names.
                yield line_number, match[0]


def read(text: str, path: str) -> OpList:
    """Read a flat list. A name without an overload means the default one, or all where the operator has no default."""
    from opcarve.common.torch_private.dispatcher import operator_names

    names = torch_names()
    dispatched = set(operator_names())
    families = {name.partition(".")[0] for name in dispatched}
    entries = {}
    for index, (line_number, typed) in enumerate(_words(text)):
        if index >= _MAX_NAMES:
            raise InputError(f"{path} is past the limit of {_MAX_NAMES:,} names; give an operator list")
        if index == 0 and typed.lower() in _COLUMN_HEADINGS:
            continue
        name = names.resolve(typed, f"{path}:{line_number}")
        entries[name] = ListEntry(all_overloads=name in families and name not in dispatched)
    if not entries:
        raise InputError(f"{path} names no operator; write one a line, like aten::add.Tensor")
    return OpList("names", entries)
