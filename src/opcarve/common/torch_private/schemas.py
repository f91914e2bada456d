"""This module reads schemas as text and as objects, TorchScript's own included."""

import torch


def _name(schema: torch.FunctionSchema) -> str:
    return f"{schema.name}.{schema.overload_name}" if schema.overload_name else schema.name


def registered_schemas() -> list[torch.FunctionSchema]:
    """Return the dispatcher's schemas, and those that only TorchScript has, such as `aten::add.int`."""
    return torch._C._jit_get_all_schemas()


def all_schemas() -> dict[str, torch.FunctionSchema]:
    """Return the registered schemas by name."""
    return {_name(schema): schema for schema in registered_schemas()}


def parse_schema(text: str) -> torch.FunctionSchema | None:
    """Parse a schema. Return None if it has a type that this process lacks, such as another library's class."""
    try:
        return torch._C.parse_schema(text)
    except (RuntimeError, IndexError, ValueError, TypeError):
        return None


def accepts_callers_of(new: torch.FunctionSchema, old: torch.FunctionSchema) -> bool:
    """Return whether a changed schema is backward compatible, by the rule of PyTorch's own release checks."""
    return bool(new.is_backward_compatible_with(old))  # type: ignore[attr-defined]
