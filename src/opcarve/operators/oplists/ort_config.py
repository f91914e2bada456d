"""ONNX Runtime's required-operators config. An entry is named as the file spells it: `ai.onnx;11;Conv`."""

import json
import re
from collections.abc import Iterator
from itertools import groupby

from opcarve.common import extras
from opcarve.errors import InputError
from opcarve.operators.oplists.lists import ListEntry, OpList, read_stamp
from opcarve.operators.oplists.names import closest, suggestion

LINE = re.compile(r"([\w.]+)\s*;\s*(\d{1,9}(?:\s*,\s*\d{1,9}){0,99})\s*;(.*)")
MAX_ENTRIES = 100_000

_OPERATOR = re.compile(r"[\s,]*(\w{1,200})\s*")
_GLOBAL_TYPES = "!globally_allowed_types;"
_ALL_IF_NONE = "!no_ops_specified_means_all_ops_are_required"


def split_name(name: str) -> tuple[str, int, str]:
    domain, version, op = name.split(";")
    return domain, int(version), op


def write(oplist: OpList) -> str:
    from opcarve.operators.vendors.onnx.selection import nest_types

    names = sorted(oplist.entries, key=split_name)
    # The build keeps one set of types for all versions of an operator: the last that it reads.
    types: dict[tuple[str, str], set[str]] = {}
    for name in names:
        types.setdefault(split_name(name)[::2], set()).update(oplist.entries[name].types)
    # JSON keeps a model's name on its comment line, whatever characters it holds.
    lines = [f"# {oplist.stamp}", *(f"# {name} is for {json.dumps(oplist.entries[name].models)}" for name in names)]
    for (domain, version), group in groupby(map(split_name, names), lambda parts: parts[:2]):
        ops = [op + (json.dumps(nest_types(types[domain, op])) if types[domain, op] else "") for _, _, op in group]
        lines.append(f"{domain};{version};{','.join(ops)}")
    return "\n".join([*lines, ""])


def _operators(text: str, where: str) -> Iterator[tuple[str, frozenset[str] | None]]:
    from opcarve.operators.vendors.onnx.selection import flatten_types

    place, end = 0, len(text.rstrip(", \t"))
    while place < end:
        match = _OPERATOR.match(text, place)
        if match is None:
            raise InputError(f"{where}: expected an operator at {text[place : place + 40]!r}; correct the line")
        place, types = match.end(), None
        if text.startswith("{", place):
            try:
                document, place = json.JSONDecoder().raw_decode(text, place)
                types = flatten_types(document)
            except (ValueError, TypeError, AttributeError, RecursionError):
                example = '{"inputs": {"0": ["float"]}}'
                raise InputError(f"{where}: the types of {match[1]} are malformed; write them like {example}") from None
        yield match[1], types


def _check_name(domain: str, op: str, known: set[tuple[str, str]], where: str) -> None:
    """An operator in a domain of the user's own is taken on trust."""
    if (domain, op) in known:
        return
    domains = {each for each, _ in known}
    if domain in domains:
        near = closest(op, [name for each, name in known if each == domain], 0.5)
        raise InputError(f"{where}: {domain} has no operator {op}; {suggestion(near[:1])}")
    if near := [each for each in closest(domain, domains, 0.8) if (each, op) in known]:
        raise InputError(f"{where}: there is no domain {domain}; {suggestion(near[:1])}")


def read(text: str, path: str) -> OpList:
    extras.require("onnx", f"checking the names in {path}")
    from opcarve.operators.vendors.onnx.selection import known_operators

    known, lines = known_operators(), text.split("\n")
    names: list[str] = []
    types: dict[tuple[str, str], frozenset[str]] = {}
    global_types, all_if_none = None, False
    for number, line in enumerate((line.partition("#")[0].strip() for line in lines), 1):
        where = f"{path}:{number}"
        if line.startswith(_GLOBAL_TYPES):
            global_types = frozenset(each.strip() for each in line.removeprefix(_GLOBAL_TYPES).split(","))
        elif line == _ALL_IF_NONE:
            all_if_none = True
        elif match := LINE.fullmatch(line):
            for op, given in _operators(match[3], where):
                _check_name(match[1], op, known, where)
                names += [f"{match[1]};{int(version)};{op}" for version in match[2].split(",")]
                types.update({} if given is None else {(match[1], op): given})
                if len(names) > MAX_ENTRIES:
                    raise InputError(f"{path} is past the limit of {MAX_ENTRIES:,} entries; give an operator list")
        elif line:
            raise InputError(f"{where}: {line[:60]!r} is not DOMAIN;OPSET;OPERATORS; write it like ai.onnx;14;Add,Relu")
    if types and global_types is not None:
        raise InputError(f"{path} has both global and per-operator types, which the build refuses; keep one kind")
    entries = {name: ListEntry(types=types.get(split_name(name)[::2], frozenset())) for name in names}
    return OpList("onnxruntime", entries, read_stamp(lines, path), all_if_none and not names, global_types)
