"""YAML with line numbers, safe tags only, and limits that hold after aliases are expanded."""

from typing import Any

import yaml

from opcarve.errors import InputError

MAX_DEPTH = 32
MAX_NODES = 500_000

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def _check_limits(text: str, path: str) -> None:
    """Reads events only: building a deep document would overflow the C parser's stack."""
    count, opened, sizes = 0, [], dict[str | None, int]()
    for event in yaml.parse(text, _Loader):
        count += sizes.get(event.anchor, MAX_NODES) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1
        if len(opened) > MAX_DEPTH:
            raise InputError(f"{path} is nested past the limit of {MAX_DEPTH} levels; give an operator list")
        if count > MAX_NODES:
            raise InputError(f"{path} is past the limit of {MAX_NODES:,} values, with aliases; give an operator list")


def load_yaml(text: str, path: str) -> tuple[Any, dict[str, int]]:
    """The document, and the first line on which each string in it stands."""
    try:
        _check_limits(text, path)
        scalars = (event for event in yaml.parse(text, _Loader) if isinstance(event, yaml.ScalarEvent))
        lines = {event.value: event.start_mark.line + 1 for event in reversed(list(scalars)) if event.start_mark}
        return yaml.load(text, _Loader), lines
    except InputError:
        raise
    except (LookupError, AttributeError) as error:
        raise InputError(f"{path}: not valid YAML: a value does not fit its !!tag; correct it") from error
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}:{mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise InputError(f"{where}: not valid YAML: {problem[:200]}; correct it") from error
