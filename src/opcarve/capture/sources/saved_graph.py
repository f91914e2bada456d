"""This module reads the calls in a `.pt2` file from its JSON. Neither torch nor anything in the file is run."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opcarve.capture.graph.wrappers import EFFECT_WRAPPERS
from opcarve.capture.sites import site_of
from opcarve.capture.sources.archive import open_archive
from opcarve.common.records.verdicts import Site
from opcarve.errors import InputError, first_line

SCHEMA_MAJOR = 8
DTYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    9: "complex32",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    28: "uint16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
    31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz",
    33: "float8_e8m0fnu",
    34: "uint32",
    35: "uint64",
}
"""The file format has its own numbers for dtypes, which are not torch's."""

_STACK_ENTRY_END = re.compile(r",[\w.<>]+\.\w+;(?!,)")
"""An entry of a module stack ends with a dotted class name and a semicolon, which alone may be part of a name."""


@dataclass(frozen=True)
class SavedCall:
    """A saved call holds what a file says of one call without being loaded."""

    op: str
    dtypes: tuple[str, ...]
    site: Site


def _op_name(target: str) -> str:
    if not target.startswith("torch.ops."):
        return f"python::{target.rpartition('.')[2]}"
    return target.removeprefix("torch.ops.").replace(".", "::", 1).removesuffix(".default")


def _module_path(stack: str) -> str:
    """Return the path of the innermost module of a serialised `nn_module_stack`.

    Its entries are `key,path,class`, unescaped. A comma in the path, as in `slice(1, 2)`, is in the key too.
    """
    *key_and_path, _class_name = _STACK_ENTRY_END.split(stack)[-1].split(",")
    return ",".join(key_and_path[len(key_and_path) // 2 :])


def _tensor_names(argument: Any) -> Iterator[str]:
    if isinstance(argument, list):
        for item in argument:
            yield from _tensor_names(item)
    elif isinstance(argument, dict) and "as_graph" not in argument:
        if argument.keys() == {"name"}:
            yield argument["name"]
        else:
            yield from _tensor_names(list(argument.values()))


def _calls_in(graph: Mapping[str, Any], parent: Site | None) -> Iterator[SavedCall]:
    tensors = graph["tensor_values"]
    for node in graph["nodes"]:
        op = _op_name(node["target"])
        arguments = [named["arg"] for named in node["inputs"]]
        if op == "python::getitem":
            continue
        if op in EFFECT_WRAPPERS:
            op = next((_op_name(argument["as_operator"]) for argument in arguments if "as_operator" in argument), op)
        metadata = node["metadata"]
        site = site_of(metadata.get("stack_trace"), _module_path(metadata.get("nn_module_stack", "")))
        if parent and not site.file:
            site = parent
        numbers = {tensors[name]["dtype"] for name in _tensor_names([arguments, node["outputs"]]) if name in tensors}
        yield SavedCall(op, tuple(sorted(DTYPES.get(number, f"dtype {number}") for number in numbers)), site)
        for argument in arguments:
            if "as_graph" in argument:
                yield from _calls_in(argument["as_graph"]["graph"], site)


def saved_calls(path: Path) -> list[SavedCall]:
    """Return the calls of every program in a file."""
    archive = open_archive(path)
    return [call for name in archive.programs for call in _graph_calls(archive.read_graph(name), path)]


def _graph_calls(text: bytes, path: Path) -> list[SavedCall]:
    try:
        program = json.loads(text)
        if (major := program["schema_version"]["major"]) != SCHEMA_MAJOR:
            raise InputError(f"{path} has graph format {major}, not {SCHEMA_MAJOR}; export it again with this torch")
        return list(_calls_in(program["graph_module"]["graph"], None))
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} has a damaged graph ({first_line(error)}); export the model again") from error
