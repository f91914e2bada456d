"""Deriving from a chat template the markers around a reply's reasoning and its answer.

Conversations that differ in one thing are rendered, and the markers are read off the difference.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from opcarve.errors import InputError
from opcarve.tasks.generate.assistant_turns import (
    ANSWER,
    ANY_NUMBER,
    CALL_ID,
    KEY,
    NAME,
    REASONING,
    VALUE,
    Lexemes,
    Turn,
    TurnRenderer,
    common_prefix,
)

IDENTIFIER = r"[\w.:/-]+"
"""The pattern of a tool's name, and of a call's id."""
_PATTERN_OF_LEXEME = {NAME: IDENTIFIER, CALL_ID: IDENTIFIER, KEY: "(?P=key)", ANY_NUMBER: r"\d+"}
_CLOSING_TAG = re.compile(r"[<\[]\|?/[\w:|]+[>\]]")
_WORD_FOR_REASONING = re.compile("think|thought|reasoning", re.IGNORECASE)


def pattern_of(lexemes: Lexemes, groups: dict[str, str] | None = None) -> str:
    """Return the pattern of lexemes with any whitespace between them. `groups` has the patterns of chosen ones."""
    patterns = _PATTERN_OF_LEXEME | (groups or {})
    return r"\s*".join(patterns.get(lexeme) or re.escape(lexeme) for lexeme in lexemes)


def after_last(lexemes: Lexemes, marker: Lexemes) -> Lexemes:
    """Return what follows the marker's last occurrence, or all the lexemes if there is none."""
    ends = (end for end in range(len(lexemes), 0, -1) if marker and lexemes[:end][-len(marker) :] == marker)
    return lexemes[next(ends, 0) :]


@dataclass(frozen=True, kw_only=True)
class DerivedMarkers:
    """These are a reply's markers other than those of tool calls. One that the model does not have is empty."""

    anchor: Lexemes
    reasoning_open: Lexemes
    reasoning_close: Lexemes
    answer_open: Lexemes
    answer_close: Lexemes

    def as_stored(self) -> dict[str, Any]:
        """Return the data of a `ReplyFormat` that has no calls."""
        reasoning = {"open": pattern_of(self.reasoning_open), "close": pattern_of(self.reasoning_close)}
        return {
            "anchor": pattern_of(self.anchor) or None,
            "reasoning": reasoning if self.reasoning_open else None,
            "answer": {"open": pattern_of(self.answer_open) or None, "close": pattern_of(self.answer_close) or None},
            "calls": None,
        }


def turn_with_reasoning(renderer: TurnRenderer) -> Turn | None:
    """Return a turn that has reasoning before its answer, or None if the template writes none."""
    with suppress(InputError):
        turn = renderer.turn({"content": ANSWER, "reasoning": REASONING})
        if ANSWER in turn.reply.partition(REASONING)[2]:
            return turn
    return None


def _rendered_reasoning(renderer: TurnRenderer) -> tuple[Lexemes, Lexemes] | None:
    """Return the marker before a message's reasoning, and all that follows it before the answer or a call."""
    turn = turn_with_reasoning(renderer)
    if turn is None:
        with suppress(InputError):  # Some templates keep only the reasoning that led to a call.
            turn = renderer.turn_with_calls([(NAME, {KEY: VALUE})], reasoning=REASONING)
    if turn is None or REASONING not in turn.reply:
        return None
    before, _, after = turn.reply.partition(REASONING)
    opening = renderer.lexemes(before)
    if not opening:  # The generation prompt has opened it.
        prompt = renderer.after_question(turn.prompt)
        opening = prompt[max((index for index, lexeme in enumerate(prompt) if renderer.is_tag(lexeme)), default=0) :]
    following = renderer.lexemes(after.partition(ANSWER)[0])
    if ANSWER not in after:
        following = _up_to_first_tag(renderer, following)
    return (opening, following) if opening and following else None


def _named_reasoning(renderer: TurnRenderer) -> tuple[Lexemes, Lexemes] | None:
    """Return the tags of reasoning for a template that writes none back.

    They are a pair whose text the template cuts out of an answer, or whose name says what it is for.
    """

    def is_cut_out(opening: str, closing: str) -> bool:
        with suppress(InputError):
            reply = renderer.turn({"content": f"{opening}{REASONING}{closing}{ANSWER}"}).reply
            return ANSWER in reply and REASONING not in reply
        return False

    for closing in dict.fromkeys(_CLOSING_TAG.findall(" ".join([renderer.source, *sorted(renderer.added_tokens)]))):
        opening = closing.replace("/", "", 1)
        if _WORD_FOR_REASONING.search(closing) or (closing in renderer.source and is_cut_out(opening, closing)):
            return [opening], [closing]
    return None


def _up_to_first_tag(renderer: TurnRenderer, lexemes: Lexemes) -> Lexemes:
    ends = (index + 1 for index, lexeme in enumerate(lexemes) if renderer.is_tag(lexeme))
    return lexemes[: next(ends, len(lexemes))]


def _anchor(renderer: TurnRenderer, reasoning_open: Lexemes) -> Lexemes:
    """Return what opens the assistant's turn, or what closes the user's if nothing does."""
    header = renderer.generation_prompt
    if reasoning_open:
        starts = (index for index in range(len(header)) if header[index:][: len(reasoning_open)] == reasoning_open)
        header = header[: next(starts, len(header))]
    return header[len(common_prefix(header, renderer.end_of_question)) :] or header


def derive_markers(renderer: TurnRenderer) -> DerivedMarkers:
    """Return the markers that the chat template writes around reasoning and an answer."""
    reasoning_open, after_reasoning = _rendered_reasoning(renderer) or _named_reasoning(renderer) or ([], [])
    anchor = _anchor(renderer, reasoning_open)
    reasoning_close = _up_to_first_tag(renderer, after_reasoning)
    before_answer = renderer.lexemes(renderer.turn({"content": ANSWER}).reply.partition(ANSWER)[0])
    answer_open = after_last(before_answer, reasoning_close)
    if not any(map(renderer.is_tag, answer_open)):
        answer_open = []
    if not answer_open:
        reasoning_close = after_reasoning
    return DerivedMarkers(
        anchor=anchor,
        reasoning_open=reasoning_open,
        reasoning_close=reasoning_close,
        answer_open=answer_open,
        answer_close=renderer.end_of_answer[:-1] if answer_open else [],
    )
