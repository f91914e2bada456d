"""A conversation to its tokens, as by transformers' `apply_chat_template`. What would not reach them is refused."""

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opcarve.errors import InputError, listed
from opcarve.runtime.tasks.generate.chat_template import render_chat, vocabulary_of
from opcarve.runtime.tasks.generate.control_tokens import control_tokens, encode_marked, marked
from opcarve.runtime.tasks.generate.messages import (
    REASONING_FIELDS,
    Message,
    checked_messages,
    plain,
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


def _render_open(source: str, messages: list[Message], variables: Mapping[str, Any], field: str) -> str:
    """The text up to the end of one field of the last message, which the reply then continues."""
    if variables.get("add_generation_prompt"):
        raise InputError("add_generation_prompt opens a new message, and continue_final_message none; give one of them")
    last = with_reasoning_aliases(copy.deepcopy(messages[-1]))
    holder, names = last, [name for name in REASONING_FIELDS if name in last] if field in REASONING_FIELDS else [field]
    if isinstance(parts := last.get(field), list) and parts and isinstance(parts[-1], dict):
        holder, names = parts[-1], ["text"]
    if not names or not all(isinstance(holder.get(name), str) for name in names):
        raise InputError(f"continue_final_message is set, and the last message has no text as its {field}; give it one")
    for name in names:
        holder[name] += f"{_END_OF_OPEN_MESSAGE} "
    text = _render(source, [*messages[:-1], last], {**variables, "add_generation_prompt": False})
    before, found, after = text.rpartition(_END_OF_OPEN_MESSAGE)
    if not found:
        raise DroppedError(f"the model's chat template leaves out the last message's {field}; do not continue it")
    return before if after.startswith(" ") else before.rstrip()  # A template that trims would have trimmed this.


def _require_variables_read(source: str, variables: Mapping[str, Any]) -> None:
    read = vocabulary_of(source).variables | {"add_generation_prompt"}
    if dropped := [str(name) for name, value in variables.items() if name not in read and value not in _EMPTY]:
        raise DroppedError(
            f"the model's chat template does not read {listed(dropped)}, which would be lost; leave that out"
        )
    if "messages" in variables:
        raise InputError("template_variables has messages; give those as the prompt")


def _is_bookkeeping(message: Message, field: str) -> bool:
    """These only tie a tool's result to its call, and most templates go by the order instead."""
    return message["role"] == "tool" and field in ("tool_call_id", "name")


def _require_messages_read(source: str, messages: list[Message], variables: Mapping[str, Any], text: str) -> None:
    """What the template does not name may still be printed with a whole message, so it is tried with another value."""

    def changes_text(place: int, field: str) -> bool:
        changed = [*messages[:place], messages[place] | {field: "another value"}, *messages[place + 1 :]]
        try:
            return _render(source, changed, variables) != text
        except InputError:
            return True

    read = {"role", "content", *vocabulary_of(source).fields}
    if read.intersection(REASONING_FIELDS[:2]):
        read.update(REASONING_FIELDS)
    for place, message in enumerate(messages):
        for field, value in message.items():
            if field in read or value in _EMPTY or _is_bookkeeping(message, field):
                continue
            if not changes_text(place, field):
                raise DroppedError(
                    f"the model's chat template does not read the {field} of message {place}, so the model would "
                    "never see it; leave it out, or put it in the content"
                )
            read.add(field)
        content = message.get("content")
        # Templates shorten the assistant's earlier turns by design.
        may_be_lost = message["role"] != "assistant" and isinstance(content, str) and content.strip() not in text
        if may_be_lost and not changes_text(place, "content"):
            raise DroppedError(
                f"the model's chat template leaves out message {place}, whose role is {message['role']!r}; "
                "put its content in a message of another role"
            )


class Chat:
    def __init__(self, settings: Mapping[str, Any], tokenizer: "Tokenizer") -> None:
        self._settings, self._tokenizer = settings, tokenizer
        self._control_tokens: dict[str, tuple[str, ...]] = {}

    def control_tokens(self, template_name: str) -> tuple[str, ...]:
        if template_name not in self._control_tokens:
            literals, stated = vocabulary_of(self._settings[template_name]).literals, self._settings["control_tokens"]
            self._control_tokens[template_name] = control_tokens(self._tokenizer, literals, stated)
        return self._control_tokens[template_name]

    def tokenize(self, messages: Sequence[Any], variables: Mapping[str, Any]) -> list[int]:
        if not isinstance(variables, Mapping):
            raise InputError(f"template_variables is of type {type(variables).__name__}; give a dict")
        try:
            return self._tokenize(checked_messages(messages), plain(variables))
        except RecursionError:
            raise InputError("the conversation holds itself, or is nested too deeply; give plain data") from None

    def _tokenize(self, messages: list[Message], variables: dict[str, Any]) -> list[int]:
        name = "default" if variables.get("tools") is None else "tool_use"
        source = self._settings[name]
        continued, sanitizes = (
            variables.pop("continue_final_message", None),
            variables.pop("sanitize_control_tokens", None),
        )
        _require_variables_read(source, variables)
        reads_parts = "text" in vocabulary_of(source).fields
        messages = [with_text_parts(message, place, reads_parts) for place, message in enumerate(messages)]
        tokens = () if sanitizes is False else self.control_tokens(name)
        messages, variables = marked(messages, tokens), self._settings["special_tokens"] | marked(variables, tokens)
        text = _render(source, messages, variables)
        _require_messages_read(source, messages, variables, text)
        if continued:
            text = _render_open(source, messages, variables, continued if isinstance(continued, str) else "content")
        return encode_marked(self._tokenizer, text, tokens)
