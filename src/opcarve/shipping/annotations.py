"""Annotates a build's entries, so that a type checker knows a wheel's model by its own parameters and results."""

import keyword
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from opcarve.common.records.manifest import UNNAMED_ENTRY, Signatures, Tree


@dataclass(frozen=True)
class MethodStub:
    """The Python source of one method's signature."""

    name: str
    parameters: str
    result: str


def method_stubs(signatures: Signatures) -> list[MethodStub]:
    """Return a method for every named entry, and `__call__` if there is only one entry."""
    methods = {name: signature for name, signature in signatures.items() if name != UNNAMED_ENTRY}
    if len(signatures) == 1:
        methods["__call__"] = next(iter(signatures.values()))
    return [
        MethodStub(name, ", ".join(["self", *_parameters(signature)]), _annotation(signature["result"], "NDArray[Any]"))
        for name, signature in methods.items()
    ]


def _is_parameter_name(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name) and name != "self"


def _parameters(signature: Mapping[str, Any]) -> list[str]:
    """Return an entry's annotated parameters, or ones that take anything if Python cannot spell some name."""
    trees = dict(signature["parameters"])
    if not all(map(_is_parameter_name, trees)):
        return ["/", "*args: Any", "**kwargs: Any"]
    required_inputs = {spec["name"] for spec in signature["inputs"] if spec["default"] is None}
    parameters = []
    default = ""
    for name, tree in trees.items():
        ((kind, content),) = tree.items()
        if kind in ("constant", "float") or (kind == "tensor" and content not in required_inputs):
            default = " = ..."  # Python wants a default on every later parameter too.
        parameters.append(f"{name}: {_annotation(tree, 'ArrayLike')}{default}")
    return parameters


def _annotation(tree: Tree, tensor_type: str) -> str:
    """Return the type of the values that a tree describes."""
    ((kind, content),) = tree.items()
    if kind == "tuple":
        members = ", ".join(_annotation(child, tensor_type) for child in content)
        return f"tuple[{members or '()'}]"
    if kind == "list":
        return f"list[{_common_annotation(content, tensor_type)}]"
    if kind == "dict":
        return f"dict[Any, {_common_annotation((child for _key, child in content), tensor_type)}]"
    return {"tensor": tensor_type, "size": "int"}.get(kind, "Any")


def _common_annotation(trees: Iterable[Tree], tensor_type: str) -> str:
    types = {_annotation(tree, tensor_type) for tree in trees}
    return types.pop() if len(types) == 1 else "Any"
