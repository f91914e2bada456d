"""Maps between the nested Python values that a model takes and returns, and its flat, named inputs and outputs.

A manifest's `Tree` describes the nesting, as a `TreeSpec` does in PyTorch.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from ..common.records.manifest import Tree
from ..errors import InputError


def _constant(kind: str, content: Any) -> Any:
    """Return the value of a `constant` leaf, or of a `float` leaf, which holds what JSON cannot: NaN or infinity."""
    return float(content) if kind == "float" else content


def _require_constant(value: Any, constant: Any, path: str) -> None:
    is_array = getattr(value, "ndim", 0) != 0
    # Comparing the texts lets NaN match NaN.
    if is_array or not (value == constant or str(value) == str(constant)):
        raise InputError(f"{path} was fixed at {constant!r} when the model was built; pass that, or build it again")


def _members(value: Any, keys: Sequence[Any], path: str) -> Mapping[Any, Any]:
    """Return the members of a mapping or a dataclass. It must have these keys, and any other must hold None."""
    members = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    unexpected = {key for key in members if members[key] is not None} - set(keys)
    missing = set(keys) - set(members)
    if unexpected or missing:
        raise InputError(f"{path} must have exactly the keys {', '.join(map(str, keys))}")
    return members


def _flatten(tree: Tree, value: Any, path: str, inputs: dict[str, Any]) -> None:
    """Add the tensors and sizes within `value` to `inputs`. `path` is the value's name in messages."""
    ((kind, content),) = tree.items()
    if kind in ("tensor", "size"):
        inputs[content] = value
    elif kind in ("constant", "float"):
        _require_constant(value, _constant(kind, content), path)
    elif kind == "dict":
        members = _members(value, [key for key, _ in content], path)
        for key, child in content:
            _flatten(child, members[key], f"{path}[{key!r}]", inputs)
    else:
        if not isinstance(value, list | tuple) or len(value) != len(content):
            raise InputError(f"{path} must be a {kind} of {len(content)} items")
        for index, child in enumerate(content):
            _flatten(child, value[index], f"{path}[{index}]", inputs)


def leaves(tree: Tree) -> Iterator[tuple[str, Any]]:
    """Yield the kind and the content of each leaf, in the order of torch's own flattening."""
    ((kind, content),) = tree.items()
    if kind == "dict":
        for _key, child in content:
            yield from leaves(child)
    elif kind in ("tuple", "list"):
        for child in content:
            yield from leaves(child)
    else:
        yield kind, content


def gather(
    parameters: Mapping[str, Tree], input_names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a call's arguments as flat inputs by name. A keyword names one of the model's parameters, or an input."""
    if len(args) > len(parameters):
        raise InputError(f"the model takes {len(parameters)} arguments ({', '.join(parameters)}), not {len(args)}")
    inputs: dict[str, Any] = {}
    for name, value in zip(parameters, args):  # noqa: B905 - Passing `strict` would cost as much as the loop.
        _flatten(parameters[name], value, name, inputs)
    for name, value in kwargs.items():
        if name in islice(parameters, len(args)):
            raise InputError(f"the input {name} is given twice; pass it by position or by name")
        if name in parameters:
            _flatten(parameters[name], value, name, inputs)
        elif name in input_names:
            inputs[name] = value
        else:
            raise InputError(f"the model has no input {name!r}; its inputs are {', '.join(input_names)}")
    return inputs


def assemble(tree: Tree, outputs: Mapping[str, Any]) -> Any:
    """Return flat outputs by name in the nesting that the tree describes."""
    ((kind, content),) = tree.items()
    if kind == "tensor":
        return outputs[content]
    if kind == "number":
        return outputs[content].item()
    if kind in ("constant", "float"):
        return _constant(kind, content)
    if kind == "dict":
        return {key: assemble(child, outputs) for key, child in content}
    children = [assemble(child, outputs) for child in content]
    return children if kind == "list" else tuple(children)
