"""Between the Python values that a model takes and returns, and its named buffers."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from opcarve.common.records.manifest import Tree
from opcarve.errors import InputError


def _gather(tree: Tree, value: Any, where: str, found: dict[str, Any]) -> None:
    ((kind, content),) = tree.items()
    if kind in ("tensor", "size"):
        found[content] = value
    elif kind in ("constant", "float"):
        built = content if kind == "constant" else float(content)
        if getattr(value, "ndim", 0) or not (value == built or str(value) == str(built)):
            raise InputError(f"{where} was fixed at {built!r} when the model was built; pass that, or build it again")
    elif kind == "dict":
        members = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        keys = [key for key, _ in content]
        if {key for key in members if members[key] is not None} - set(keys) or set(keys) - set(members):
            raise InputError(f"{where} must have exactly the keys {', '.join(map(str, keys))}")
        for key, child in content:
            _gather(child, members[key], f"{where}[{key!r}]", found)
    else:
        if not isinstance(value, list | tuple) or len(value) != len(content):
            raise InputError(f"{where} must be a {kind} of {len(content)} items")
        for place, child in enumerate(content):
            _gather(child, value[place], f"{where}[{place}]", found)


def leaves(tree: Tree) -> Iterator[tuple[str, Any]]:
    """The kind and the content of each leaf, in the order of torch's own flattening."""
    ((kind, content),) = tree.items()
    if kind in ("tuple", "list", "dict"):
        for child in content:
            yield from leaves(child[1] if kind == "dict" else child)
    else:
        yield kind, content


def gather(
    parameters: Mapping[str, Tree], names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """The given inputs by buffer name. A keyword is one of the model's parameters, or a buffer's own name."""
    if len(args) > len(parameters):
        raise InputError(f"the model takes {len(parameters)} arguments ({', '.join(parameters)}), not {len(args)}")
    found: dict[str, Any] = {}
    for name, value in zip(parameters, args):  # noqa: B905 - The keyword would cost as much as the loop.
        _gather(parameters[name], value, name, found)
    for name, value in kwargs.items():
        if name in islice(parameters, len(args)):
            raise InputError(f"the input {name} is given twice; pass it by position or by name")
        if name in parameters:
            _gather(parameters[name], value, name, found)
        elif name in names:
            found[name] = value
        else:
            raise InputError(f"the model has no input {name!r}; its inputs are {', '.join(names)}")
    return found


def assemble(tree: Tree, arrays: Mapping[str, Any]) -> Any:
    ((kind, content),) = tree.items()
    if kind == "tensor":
        return arrays[content]
    if kind == "number":
        return arrays[content].item()
    if kind in ("constant", "float"):
        return content if kind == "constant" else float(content)
    if kind == "dict":
        return {key: assemble(child, arrays) for key, child in content}
    children = [assemble(child, arrays) for child in content]
    return children if kind == "list" else tuple(children)
