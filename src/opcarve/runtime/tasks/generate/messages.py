"""Turning a caller's messages and variables into the plain data that a chat template gets from transformers."""

import dataclasses
import inspect
import json
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from ....errors import InputError, first_line
from .tool_calls import ToolCall

Message = dict[str, Any]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
"""The names that a message's reasoning goes by, in the order that transformers prefers."""


def _schema_of(function: Any) -> Any:
    """Return the JSON schema of a tool that was given as a Python function."""
    if find_spec("transformers") is None:
        raise InputError(f"the tool {function.__name__} is a function; give its JSON schema, or install transformers")
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:
        raise InputError(
            f"the tool {function.__name__} has no JSON schema: {first_line(error)}; give it type hints and a docstring"
        ) from error


def to_plain_data(value: Any) -> Any:
    """Return the value in JSON's types alone.

    A chat template is a stranger's code, and must not reach the methods of a caller's objects.
    """
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, np.generic):
        return to_plain_data(value.item())
    if isinstance(value, str):
        return str.__str__(value)  # `str(value)` would give the name of an enum's member.
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, Mapping):
        return {to_plain_data(key): to_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain_data(item) for item in value]
    if isinstance(value, ToolCall):
        return to_plain_data(value.as_dict())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: to_plain_data(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if callable(getattr(value, "model_dump", None)):  # Pydantic's models, as the clients of chat APIs return them.
        return to_plain_data(value.model_dump())
    if inspect.isfunction(value) or inspect.ismethod(value):
        return _schema_of(value)
    raise InputError(f"the conversation holds a {type(value).__name__}, and the build takes text; leave it out")


def checked_messages(messages: Sequence[Any]) -> list[Message]:
    """Return the messages as plain data, without the fields that are None."""
    if not messages:
        raise InputError("the conversation is empty; give at least one message")
    checked = []
    for index, message in enumerate(map(to_plain_data, messages)):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise InputError(
                f"item {index} of the prompt is no message with a role; give one text, or a list of messages "
                "such as {'role': 'user', 'content': 'Hello'}"
            )
        needs_no_content = any(message.get(field) is not None for field in ("tool_calls", *REASONING_FIELDS))
        if not needs_no_content and not isinstance(message.get("content"), str | list | dict):
            raise InputError(f"message {index} has no text as its content; give it one")
        checked.append({key: value for key, value in message.items() if value is not None})
    return checked


def with_reasoning_aliases(message: Message) -> Message:
    """Return the message with its reasoning under both of the names that chat templates read."""
    reasoning = next((message[field] for field in REASONING_FIELDS if field in message), None)
    return message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}


def with_arguments_as_json(message: Message) -> Message:
    """Write the arguments of the message's calls as strings of JSON, for a template that would fail on a dict."""

    def converted(call: Any) -> Any:
        function = call.get("function") if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("arguments"), dict):
            return call
        return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(converted, calls))} if isinstance(calls, list) else message


def with_text_parts(message: Message, index: int, template_reads_parts: bool) -> Message:
    """Join content that is a list of parts into one text, for a template that would fail on the list or print it."""
    parts = message.get("content")
    if not isinstance(parts, list) or not all(isinstance(part, dict) and "type" in part for part in parts):
        return message
    for part in parts:
        if not isinstance(part.get("text"), str):
            raise InputError(
                f"message {index} has a part of the type {part['type']!r}, and the build takes text; leave it out"
            )
    return message if template_reads_parts else message | {"content": "".join(part["text"] for part in parts)}
