"""Reads and writes ONNX Runtime's config of required operators. Entries are named as there: `ai.onnx;11;Conv`."""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from opcarve.common import extras
from opcarve.errors import InputError
from opcarve.operators.oplists.lists import ListEntry, OpList, read_stamp
from opcarve.operators.oplists.names import closest, suggestion

LINE = re.compile(r"(?P<domain>[\w.]+)\s*;\s*(?P<opsets>\d{1,9}(?:\s*,\s*\d{1,9}){0,99})\s*;(?P<operators>.*)")

_MAX_ENTRIES = 100_000
_OPERATOR = re.compile(r"[\s,]*(\w{1,200})\s*")
_GLOBAL_TYPES = "!globally_allowed_types;"
_ALL_IF_NONE = "!no_ops_specified_means_all_ops_are_required"


class EntryName(NamedTuple):
    """These are the three parts of an entry's name."""

    domain: str
    opset: int
    op: str

    @property
    def operator(self) -> tuple[str, str]:
        """Return what all opsets of one operator share."""
        return self.domain, self.op


def split_name(name: str) -> EntryName:
    """Return the parts of `DOMAIN;OPSET;OPERATOR`."""
    domain, opset, op = name.split(";")
    return EntryName(domain, int(opset), op)


def write(oplist: OpList) -> str:
    """Return the config's text, with the stamp and each entry's models in comments."""
    from opcarve.operators.vendors.onnx.selection import nest_types

    names = sorted(oplist.entries, key=split_name)
    # The build keeps one set of types for all opsets of an operator: the last that it reads.
    types: dict[tuple[str, str], set[str]] = {}
    for name in names:
        types.setdefault(split_name(name).operator, set()).update(oplist.entries[name].types)

    def with_types(name: EntryName) -> str:
        return name.op + json.dumps(nest_types(types[name.operator])) if types[name.operator] else name.op

    # JSON keeps a model's name on its comment line, whatever characters it holds.
    lines = [f"# {oplist.stamp}", *(f"# {name} is for {json.dumps(oplist.entries[name].models)}" for name in names)]
    for (domain, opset), group in groupby(map(split_name, names), lambda name: (name.domain, name.opset)):
        lines.append(f"{domain};{opset};{','.join(map(with_types, group))}")
    return "\n".join([*lines, ""])


def _operators(text: str, where: str) -> Iterator[tuple[str, frozenset[str] | None]]:
    """Yield each operator of a line's last field, with the types in the JSON that may follow it."""
    from opcarve.operators.vendors.onnx.selection import flatten_types

    position = 0
    end = len(text.rstrip(", \t"))
    while position < end:
        match = _OPERATOR.match(text, position)
        if match is None:
            raise InputError(f"{where}: expected an operator at {text[position : position + 40]!r}; correct the line")
        op = match[1]
        position = match.end()
        types = None
        if text.startswith("{", position):
            try:
                document, position = json.JSONDecoder().raw_decode(text, position)
                types = flatten_types(document)
            except (ValueError, TypeError, AttributeError, RecursionError):
                example = '{"inputs": {"0": ["float"]}}'
                raise InputError(f"{where}: the types of {op} are malformed; write them like {example}") from None
        yield op, types


def _check_name(domain: str, op: str, known: set[tuple[str, str]], where: str) -> None:
    """Refuse a misspelt operator or domain. An operator in a domain of the user's own is taken on trust."""
    if (domain, op) in known:
        return
    domains = {known_domain for known_domain, _ in known}
    if domain in domains:
        near_ops = closest(op, [known_op for known_domain, known_op in known if known_domain == domain], 0.5)
        raise InputError(f"{where}: {domain} has no operator {op}; {suggestion(near_ops[:1])}")
    if near_domains := [near for near in closest(domain, domains, 0.8) if (near, op) in known]:
        raise InputError(f"{where}: there is no domain {domain}; {suggestion(near_domains[:1])}")


def read(text: str, path: str) -> OpList:
    """Read a config, and check its names against the installed ONNX and ONNX Runtime."""
    extras.require("onnx", f"checking the names in {path}")
    from opcarve.operators.vendors.onnx.selection import known_operators

    known = known_operators()
    lines = text.split("\n")
    names: list[str] = []
    types: dict[tuple[str, str], frozenset[str]] = {}
    global_types = None
    all_if_none = False
    for line_number, commented_line in enumerate(lines, 1):
        line = commented_line.partition("#")[0].strip()
        where = f"{path}:{line_number}"
        if line.startswith(_GLOBAL_TYPES):
            global_types = frozenset(map(str.strip, line.removeprefix(_GLOBAL_TYPES).split(",")))
        elif line == _ALL_IF_NONE:
            all_if_none = True
        elif match := LINE.fullmatch(line):
            domain = match["domain"]
            for op, op_types in _operators(match["operators"], where):
                _check_name(domain, op, known, where)
                names += [f"{domain};{int(opset)};{op}" for opset in match["opsets"].split(",")]
                if op_types is not None:
                    types[domain, op] = op_types
                if len(names) > _MAX_ENTRIES:
                    raise InputError(f"{path} is past the limit of {_MAX_ENTRIES:,} entries; give an operator list")
        elif line:
            raise InputError(f"{where}: {line[:60]!r} is not DOMAIN;OPSET;OPERATORS; write it like ai.onnx;14;Add,Relu")
    if types and global_types is not None:
        raise InputError(f"{path} has both global and per-operator types, which the build refuses; keep one kind")
    return OpList(
        runtime="onnxruntime",
        entries={name: ListEntry(types=types.get(split_name(name).operator, frozenset())) for name in names},
        stamp=read_stamp(lines, path),
        all_operators=all_if_none and not names,
        global_types=global_types,
    )
