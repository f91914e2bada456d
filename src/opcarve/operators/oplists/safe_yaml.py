"""Loads YAML with line numbers, safe tags only, and limits that hold after aliases are expanded."""

from dataclasses import dataclass
from typing import Any

import yaml

from opcarve.errors import InputError

_MAX_DEPTH = 32
_MAX_NODES = 500_000

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class YamlFile:
    """A YAML file holds its document, and can say where a string in it stands."""

    path: str
    document: Any
    first_lines: dict[str, int]

    def where(self, value: object) -> str:
        """Return `PATH:LINE` for the first line on which the value stands."""
        return f"{self.path}:{self.first_lines.get(str(value), 1)}"


def _check_limits(text: str, path: str) -> None:
    """Refuse a deep or large document by its events alone: building a deep one would overflow the C parser's stack."""
    node_count = 0
    open_collections = []
    anchor_sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, _Loader):
        # An alias of a collection that is still open is a cycle, which has no end.
        node_count += anchor_sizes.get(event.anchor, _MAX_NODES) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, node_count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, count_at_start = open_collections.pop()
            anchor_sizes[anchor] = node_count - count_at_start
        elif isinstance(event, yaml.ScalarEvent):
            anchor_sizes[event.anchor] = 1
        if len(open_collections) > _MAX_DEPTH:
            raise InputError(f"{path} is nested past the limit of {_MAX_DEPTH} levels; give an operator list")
        if node_count > _MAX_NODES:
            raise InputError(f"{path} is past the limit of {_MAX_NODES:,} values, with aliases; give an operator list")


def _first_lines(text: str) -> dict[str, int]:
    lines: dict[str, int] = {}
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.ScalarEvent) and event.start_mark:
            lines.setdefault(event.value, event.start_mark.line + 1)
    return lines


def load_yaml(text: str, path: str) -> YamlFile:
    """Load the text of the file at `path`, or raise an InputError that names the faulty line."""
    try:
        _check_limits(text, path)
        return YamlFile(path, yaml.load(text, _Loader), _first_lines(text))
    except InputError:
        raise
    except (LookupError, AttributeError) as error:
        raise InputError(f"{path}: not valid YAML: a value does not fit its !!tag; correct it") from error
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}:{mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise InputError(f"{where}: not valid YAML: {problem[:200]}; correct it") from error
