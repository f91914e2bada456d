"""The tools that a caller offers, and the record of a call to one."""

from dataclasses import dataclass
from typing import Any

from ....errors import InputError

OfferedTools = dict[str, dict[str, Any]]
"""The JSON schema of each tool's parameters, by the tool's name."""


@dataclass(frozen=True)
class ToolCall:
    """A call that a model makes to one of the tools that it was offered."""

    name: str
    arguments: dict[str, Any]
    id: str
    """What the tool's result gives as its `tool_call_id`."""

    def as_dict(self) -> dict[str, Any]:
        """Return the call as chat templates read it in a message's `tool_calls`."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


def parameters_by_tool(tools: Any) -> OfferedTools:
    """Check tools that are given as plain data, and return their parameters."""
    if not isinstance(tools, list):
        raise InputError(f"tools is of type {type(tools).__name__}; give a list of JSON schemas or functions")
    parameters = {}
    for index, tool in enumerate(tools):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
            raise InputError(
                f"tool {index} has no name; give it as "
                "{'type': 'function', 'function': {'name': ..., 'description': ..., 'parameters': ...}}"
            )
        name, schema = function["name"], function.get("parameters") or {}
        if name in parameters:
            raise InputError(f"two tools are named {name}; rename one")
        if not isinstance(schema, dict) or not isinstance(schema.get("properties", {}), dict):
            raise InputError(f"the parameters of the tool {name} are no JSON schema of an object; give one")
        parameters[name] = schema
    return parameters
