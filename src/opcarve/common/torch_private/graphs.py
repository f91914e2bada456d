"""Operator classes, schemas and pytrees."""

from typing import Any

import torch
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch.utils import _pytree as pytree

__all__ = ["HigherOrderOperator", "OpOverload", "aliased_arguments", "named_arguments", "pytree", "schema"]


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def named_arguments(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of a call by its schema name, in schema order, with defaults filled in."""
    return {
        parameter.name: args[place] if place < len(args) else kwargs.get(parameter.name, parameter.default_value)
        for place, parameter in enumerate(op._schema.arguments)
    }


def aliased_arguments(op: OpOverload) -> dict[str, bool]:
    """The arguments that the result may be a view of, or that the operator writes (True)."""
    return {each.name: each.alias_info.is_write for each in op._schema.arguments if each.alias_info is not None}
