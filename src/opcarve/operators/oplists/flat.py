"""A flat list of PyTorch operator names: one a line, separated by commas or spaces, or a YAML or JSON list."""

import re
from collections.abc import Iterable, Iterator

from opcarve.errors import InputError
from opcarve.operators.oplists.lists import ListEntry, OpList
from opcarve.operators.oplists.names import torch_names

MAX_NAMES = 100_000

_HEADINGS = ("name", "names", "op", "ops", "operator", "operators")


def words(text: str) -> Iterator[tuple[int, str]]:
    """Each name with its line. Of a whole schema, only the name counts."""
    for number, line in enumerate(text.split("\n"), 1):
        names = re.split(r"#|//|\(", line, maxsplit=1)[0]
        for word in re.finditer(r"""[^\s,;"'\[\]\u2018\u2019\u201c\u201d]+""", names):
            if word[0].strip("-."):
                yield number, word[0]


def read(found: Iterable[tuple[int, str]], path: str) -> OpList:
    """A name without an overload means the default one, or all of them where the operator has no default."""
    from opcarve.common.torch_private.dispatcher import operator_names

    names, entries, dispatched = torch_names(), {}, set(operator_names())
    families = {name.partition(".")[0] for name in dispatched}
    for count, (line, typed) in enumerate(found):
        if count >= MAX_NAMES:
            raise InputError(f"{path} is past the limit of {MAX_NAMES:,} names; give an operator list")
        if count or typed.lower() not in _HEADINGS:
            name = names.resolve(typed, f"{path}:{line}")
            entries[name] = ListEntry(all_overloads=name in families and name not in dispatched)
    if not entries:
        raise InputError(f"{path} names no operator; write one a line, like aten::add.Tensor")
    return OpList("names", entries)
