"""Rendering an assistant's turn with a chat template, to see what the model was trained to write."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from opcarve.errors import InputError
from opcarve.runtime.tasks.generate.chat_template import render_chat
from opcarve.runtime.tasks.generate.markers import can_be_marker
from opcarve.runtime.tasks.generate.messages import with_reasoning_aliases

# These stand for the parts of a conversation. No template has them, and JSON does not escape them.
QUESTION, ANSWER, REASONING = "zqquestion", "zqanswer", "zqreasoning"
NAME, KEY, VALUE, OTHER_KEY, OTHER_VALUE = "zqname", "zqkey", "zqvalue", "zqotherkey", "zqothervalue"
CALL_ID = "zqcallsid"
"""Some templates insist on nine letters and digits."""
_PLACEHOLDER = "|".join((QUESTION, ANSWER, REASONING, NAME, KEY, VALUE, OTHER_KEY, OTHER_VALUE, CALL_ID))
_TAG = rf"<(?:(?!{_PLACEHOLDER})[^\s<>])+>|\[/?[A-Z_]+\]"
ANY_NUMBER = "0"
"""The lexeme of every number, since templates number their calls."""

Lexemes = list[str]
"""A text as its added tokens, tags, words and punctuation, without whitespace. Markers are compared in these units."""


def common_prefix(first: Lexemes, second: Lexemes) -> Lexemes:
    """Return the lexemes that both lists begin with."""
    for index, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return first[:index]
    return first[: len(second)]


def common_suffix(first: Lexemes, second: Lexemes) -> Lexemes:
    """Return the lexemes that both lists end with."""
    return common_prefix(first[::-1], second[::-1])[::-1]


def without_suffix(lexemes: Lexemes, suffix: Lexemes) -> Lexemes:
    """Return the lexemes without as much of `suffix` as they end with."""
    return lexemes[: len(lexemes) - len(common_suffix(lexemes, suffix))]


@dataclass(frozen=True)
class Turn:
    """A rendered conversation, cut where the model would begin to write and where it would stop."""

    prompt: str
    reply: str


class TurnRenderer:
    """A turn renderer puts one question and one message of the assistant through a chat template."""

    def __init__(
        self, source: str, variables: Mapping[str, Any], tokenizer: Tokenizer, arguments_as_json: bool = False
    ) -> None:
        self.source = source
        self._variables = {"enable_thinking": True, **variables}
        self._arguments_as_json = arguments_as_json
        added = tokenizer.get_added_tokens_decoder().values()
        self.added_tokens = {token.content for token in added if token.special or can_be_marker(token.content)}
        self._special_tokens = {token.content for token in added if token.special}
        written = "\0".join([source, *(value for value in variables.values() if isinstance(value, str))])
        tokens = sorted((token for token in self.added_tokens if token in written), key=len, reverse=True)
        word = rf"(?:(?!{_PLACEHOLDER})[^\W\d])+"
        self._lexeme = re.compile("|".join([*map(re.escape, tokens), _PLACEHOLDER, _TAG, word, r"\d+", r"\S"]))

    def lexemes(self, text: str) -> Lexemes:
        """Return the lexemes of a text."""
        return [ANY_NUMBER if lexeme.isdecimal() else lexeme for lexeme in self._lexeme.findall(text)]

    def is_tag(self, lexeme: str) -> bool:
        """Return whether a lexeme is markup that can be a marker on its own."""
        return lexeme in self.added_tokens or re.fullmatch(_TAG, lexeme) is not None

    def _render(self, message: Mapping[str, Any] | None, opens_reply: bool) -> str:
        messages = [{"role": "user", "content": QUESTION}]
        if message is not None:
            messages.append(with_reasoning_aliases({"role": "assistant", "content": "", **message}))
        text = render_chat(self.source, messages, self._variables | {"add_generation_prompt": opens_reply})
        if QUESTION not in text:
            raise InputError("its chat template rewrites the user's message")
        return text

    def after_question(self, text: str) -> Lexemes:
        """Return the lexemes that follow the user's message."""
        return self.lexemes(text.rpartition(QUESTION)[2])

    @cached_property
    def generation_prompt(self) -> Lexemes:
        """What follows the user's message in a prompt."""
        return self.after_question(self._render(None, opens_reply=True))

    @cached_property
    def end_of_question(self) -> Lexemes:
        """What follows the user's message when no reply is opened."""
        return self.after_question(self._render(None, opens_reply=False))

    @cached_property
    def _ending(self) -> tuple[str, str]:
        """What follows an answer: up to the end token, which the model writes, and after it."""
        _, answer, ending = self._render({"content": ANSWER}, opens_reply=False).rpartition(ANSWER)
        if not answer:
            raise InputError("its chat template leaves out the assistant's message")
        ends = (lexeme.end() for lexeme in self._lexeme.finditer(ending) if lexeme[0] in self._special_tokens)
        end = next(ends, 0)
        return ending[:end], ending[end:]

    @property
    def end_of_answer(self) -> Lexemes:
        """What the model writes after an answer, with the end token as its last."""
        return self.lexemes(self._ending[0])

    def turn(self, message: Mapping[str, Any]) -> Turn:
        """Return the turn of an assistant's message. As much of the generation prompt as it has is in the prompt."""
        text = self._render(message, opens_reply=False).removesuffix(self._ending[1])
        shared = len(common_prefix(self.generation_prompt, self.after_question(text)))
        starts = [lexeme.start() for lexeme in self._lexeme.finditer(text, text.rindex(QUESTION) + len(QUESTION))]
        cut = [*starts, len(text)][shared]
        return Turn(text[:cut], text[cut:])

    def turn_with_calls(self, calls: Sequence[tuple[str, Mapping[str, Any]]], **fields: str) -> Turn:
        """Return the turn of a message that makes these calls, each a tool's name and its arguments."""
        tool_calls = []
        for name, arguments in calls:
            given = json.dumps(arguments, ensure_ascii=False) if self._arguments_as_json else arguments
            tool_calls.append({"id": CALL_ID, "type": "function", "function": {"name": name, "arguments": given}})
        return self.turn({"tool_calls": tool_calls, **fields})
