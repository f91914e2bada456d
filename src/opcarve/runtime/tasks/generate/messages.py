"""A caller's messages and template variables as the plain data that a chat template gets from transformers."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from opcarve.errors import InputError, first_line

Message = dict[str, Any]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
"""Names for one thing, in the order that transformers prefers."""


def _schema_of(function: Any) -> Any:
    if find_spec("transformers") is None:
        raise InputError(f"the tool {function.__name__} is a function; give its JSON schema, or install transformers")
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:
        raise InputError(
            f"the tool {function.__name__} has no JSON schema: {first_line(error)}; give it type hints and a docstring"
        ) from error


def plain(value: Any) -> Any:
    """JSON's types alone. A template is a stranger's code, and must not reach the methods of a caller's objects."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, np.generic):
        return plain(value.item())
    if isinstance(value, str):
        return str.__str__(value)  # `str(value)` would give the name of an enum's member.
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if callable(getattr(value, "model_dump", None)):  # Pydantic's models, as the clients of chat APIs return them.
        return plain(value.model_dump())
    if inspect.isfunction(value) or inspect.ismethod(value):
        return _schema_of(value)
    raise InputError(f"the conversation holds a {type(value).__name__}, and the build takes text; leave it out")


def checked_messages(messages: Sequence[Any]) -> list[Message]:
    """The messages as plain data, without the fields that are None."""
    if not messages:
        raise InputError("the conversation is empty; give at least one message")
    checked = []
    for place, message in enumerate(map(plain, messages)):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise InputError(
                f"item {place} of the prompt is no message with a role; give one text, or a list of messages "
                "such as {'role': 'user', 'content': 'Hello'}"
            )
        has_other_words = any(message.get(field) is not None for field in ("tool_calls", *REASONING_FIELDS))
        if not has_other_words and not isinstance(message.get("content"), str | list | dict):
            raise InputError(f"message {place} has no text as its content; give it one")
        checked.append({key: value for key, value in message.items() if value is not None})
    return checked


def with_reasoning_aliases(message: Message) -> Message:
    """Templates read a message's reasoning under either of two names."""
    reasoning = next((message[field] for field in REASONING_FIELDS if field in message), None)
    return message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}


def with_text_parts(message: Message, place: int, template_reads_parts: bool) -> Message:
    """Content that is a list of parts becomes one text, for a template that would fail on the list or print it."""
    parts = message.get("content")
    if not isinstance(parts, list) or not all(isinstance(part, dict) and "type" in part for part in parts):
        return message
    for part in parts:
        if not isinstance(part.get("text"), str):
            raise InputError(
                f"message {place} has a part of the type {part['type']!r}, and the build takes text; leave it out"
            )
    return message if template_reads_parts else message | {"content": "".join(part["text"] for part in parts)}
