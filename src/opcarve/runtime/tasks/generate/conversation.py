"""Tokenizing a conversation as transformers' `apply_chat_template` does, and refusing what the template drops."""

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ....errors import InputError, listed
from .chat_template import render_chat, symbols_of
from .control_tokens import control_tokens, encode_marked, mark_control_tokens
from .messages import (
    REASONING_FIELDS,
    Message,
    checked_messages,
    to_plain_data,
    with_arguments_as_json,
    with_reasoning_aliases,
    with_text_parts,
)

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_END_OF_OPEN_MESSAGE = "OPCARVE_CONTINUES_HERE"
_EMPTY: tuple[Any, ...] = (None, "", [], {})


class DroppedError(InputError):
    """The chat template would leave a part of what the caller gave out of the prompt."""


def _render(source: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    return render_chat(source, [with_reasoning_aliases(message) for message in messages], variables)


def _mark_end_of_field(message: Message, field: str) -> None:
    """Append a marker to the field's text: under each alias of reasoning, or in the last of a list of parts."""
    parts = message.get(field)
    if isinstance(parts, list) and parts and isinstance(parts[-1], dict):
        container, keys = parts[-1], ["text"]
    elif field in REASONING_FIELDS:
        container, keys = message, [alias for alias in REASONING_FIELDS if alias in message]
    else:
        container, keys = message, [field]
    if not keys or not all(isinstance(container.get(key), str) for key in keys):
        raise InputError(f"continue_final_message is set, and the last message has no text as its {field}; give it one")
    for key in keys:
        container[key] += f"{_END_OF_OPEN_MESSAGE} "


def _render_open(source: str, messages: list[Message], variables: Mapping[str, Any], field: str) -> str:
    """Return the text up to the end of one field of the last message, which the reply then continues."""
    if variables.get("add_generation_prompt"):
        raise InputError("add_generation_prompt opens a new message, and continue_final_message none; give one of them")
    last = with_reasoning_aliases(copy.deepcopy(messages[-1]))
    _mark_end_of_field(last, field)
    text = _render(source, [*messages[:-1], last], {**variables, "add_generation_prompt": False})
    before, marker, after = text.rpartition(_END_OF_OPEN_MESSAGE)
    if not marker:
        raise DroppedError(f"the model's chat template leaves out the last message's {field}; do not continue it")
    return before if after.startswith(" ") else before.rstrip()  # A template that trims would have trimmed this.


def _require_variables_read(source: str, variables: Mapping[str, Any]) -> None:
    """Refuse a variable that the template never reads."""
    read = symbols_of(source).variables | {"add_generation_prompt"}
    dropped = [str(name) for name, value in variables.items() if name not in read and value not in _EMPTY]
    if dropped:
        raise DroppedError(
            f"the model's chat template does not read {listed(dropped)}, which would be lost; leave that out"
        )
    if "messages" in variables:
        raise InputError("template_variables has messages; give those as the prompt")


def _is_bookkeeping(message: Message, field: str) -> bool:
    """Return whether the field only ties a tool's result to its call. Most templates go by the order instead."""
    return message["role"] == "tool" and field in ("tool_call_id", "name")


def _require_messages_read(source: str, messages: list[Message], variables: Mapping[str, Any], text: str) -> None:
    """Refuse a message, or a field of one, that has no effect on the rendered `text`.

    A field that the template does not name may still be printed with its whole message, so another value is tried.
    """

    def changes_text(index: int, field: str) -> bool:
        changed = [*messages[:index], messages[index] | {field: "another value"}, *messages[index + 1 :]]
        try:
            return _render(source, changed, variables) != text
        except InputError:
            return True

    read = {"role", "content", *symbols_of(source).fields}
    if "reasoning_content" in read or "thinking" in read:
        read.update(REASONING_FIELDS)
    for index, message in enumerate(messages):
        for field, value in message.items():
            if field in read or value in _EMPTY or _is_bookkeeping(message, field):
                continue
            if not changes_text(index, field):
                raise DroppedError(
                    f"the model's chat template does not read the {field} of message {index}, so the model would "
                    "never see it; leave it out, or put it in the content"
                )
            read.add(field)
        content = message.get("content")
        # Templates shorten the assistant's earlier turns by design.
        may_be_lost = message["role"] != "assistant" and isinstance(content, str) and content.strip() not in text
        if may_be_lost and not changes_text(index, "content"):
            raise DroppedError(
                f"the model's chat template leaves out message {index}, whose role is {message['role']!r}; "
                "put its content in a message of another role"
            )


class ChatTokenizer:
    """A chat tokenizer turns messages into tokens, through a model's default template or its template for tools."""

    def __init__(self, settings: Mapping[str, Any], tokenizer: "Tokenizer") -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        self._control_tokens: dict[str, tuple[str, ...]] = {}

    def control_tokens(self, template_name: str) -> tuple[str, ...]:
        """Return the tokens that only this template may write, and that stay text if a user types them."""
        if template_name not in self._control_tokens:
            literals = symbols_of(self._settings[template_name]).literals
            stated = self._settings["control_tokens"]
            self._control_tokens[template_name] = control_tokens(self._tokenizer, literals, stated)
        return self._control_tokens[template_name]

    def reasoning_field(self, has_tools: bool) -> str | None:
        """Return the field of a message from which the template reads reasoning, or None if it reads none."""
        fields = symbols_of(self._settings["tool_use" if has_tools else "default"]).fields
        if "reasoning_content" in fields or "thinking" in fields:
            return "reasoning_content"
        return "reasoning" if "reasoning" in fields else None

    def tokenize(self, messages: Sequence[Any], variables: Mapping[str, Any]) -> list[int]:
        """Return the conversation's tokens. The template also gets `variables`, such as `tools`."""
        if not isinstance(variables, Mapping):
            raise InputError(f"template_variables is of type {type(variables).__name__}; give a dict")
        try:
            return self._tokenize(checked_messages(messages), to_plain_data(variables))
        except RecursionError:
            raise InputError("the conversation holds itself, or is nested too deeply; give plain data") from None

    def _tokenize(self, messages: list[Message], variables: dict[str, Any]) -> list[int]:
        name = "default" if variables.get("tools") is None else "tool_use"
        source = self._settings[name]
        continued = variables.pop("continue_final_message", None)
        sanitizes = variables.pop("sanitize_control_tokens", None)
        _require_variables_read(source, variables)
        reads_parts = "text" in symbols_of(source).fields
        messages = [with_text_parts(message, index, reads_parts) for index, message in enumerate(messages)]
        if self._settings.get("arguments_as_json"):
            messages = list(map(with_arguments_as_json, messages))
        tokens = () if sanitizes is False else self.control_tokens(name)
        messages = mark_control_tokens(messages, tokens)
        variables = self._settings["special_tokens"] | mark_control_tokens(variables, tokens)
        text = _render(source, messages, variables)
        _require_messages_read(source, messages, variables, text)
        if continued:
            text = _render_open(source, messages, variables, continued if isinstance(continued, str) else "content")
        return encode_marked(self._tokenizer, text, tokens)
