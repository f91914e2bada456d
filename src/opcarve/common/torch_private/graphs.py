"""This module exposes the operator classes, their schemas, and pytrees."""

from typing import Any

import torch
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch.utils import _pytree as pytree

__all__ = ["HigherOrderOperator", "OpOverload", "aliased_arguments", "named_arguments", "pytree", "schema"]


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def named_arguments(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return every argument of a call by its schema name, in schema order, with defaults filled in."""
    return {
        parameter.name: args[index] if index < len(args) else kwargs.get(parameter.name, parameter.default_value)
        for index, parameter in enumerate(op._schema.arguments)
    }


def aliased_arguments(op: OpOverload) -> dict[str, bool]:
    """Return the arguments that the result may be a view of, each with whether the operator writes to it."""
    return {
        parameter.name: parameter.alias_info.is_write
        for parameter in op._schema.arguments
        if parameter.alias_info is not None
    }
