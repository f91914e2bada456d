"""Splitting a reply into its reasoning, its answer and its tool calls, a token at a time."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import regex

from ....errors import InputError
from .markers import PATTERN_SECONDS, MarkedTextStream, Marker
from .reply import ReplyDelta
from .reply_format import CallSyntax, ReplyFormat
from .tool_calls import OfferedTools, ToolCall

_ID_CHARACTERS = 9
"""Some chat templates insist on a call's id having exactly nine letters and digits."""


class _Part:
    """The answer or the reasoning. Whitespace between its ends and a marker is only layout, and is dropped."""

    def __init__(self) -> None:
        self.has_begun = False
        self._held_whitespace = ""
        self._follows_marker = False

    def note_marker(self) -> None:
        self._follows_marker = True
        if not self.has_begun:
            self._held_whitespace = ""

    def write(self, text: str) -> str:
        """Return the text that is sure to belong to the part."""
        if self._follows_marker and (self._held_whitespace or not self.has_begun):
            text = text.lstrip()
        visible = text.rstrip()
        if not visible:
            self._held_whitespace += text
            return ""
        sent = self._held_whitespace + visible
        self._held_whitespace = text[len(visible) :]
        self.has_begun, self._follows_marker = True, False
        return sent

    def finish(self) -> str:
        """Return the whitespace that no marker followed after all."""
        held, self._held_whitespace = self._held_whitespace, ""
        return "" if self._follows_marker else held


@dataclass
class _OpenCall:
    """A call whose opening marker has been found."""

    opening: regex.Match[str]
    searched_to: int
    """No closing marker before this position ends the call."""


class ReplyParser:
    """A reply parser is fed one reply's tokens, and gives each piece of the reply as soon as it is sure.

    Only markers, and the whitespace around them, are dropped. What looks like a call and is none stays in the answer.
    """

    def __init__(self, reply_format: ReplyFormat, prompt: Sequence[int], tools: OfferedTools) -> None:
        """Begin the reply to a prompt of these tokens. Without `tools`, nothing is a call."""
        self._format = reply_format
        self._prompt = prompt
        self._tools = tools
        self._syntax = reply_format.calls if tools else None
        self._stream = MarkedTextStream(reply_format.tokens)
        self._text = ""
        self._position = 0
        """The marked text before this position has been given out, or was a marker."""
        self._answer, self._reasoning = _Part(), _Part()
        reasoning_so_far = reply_format.open_reasoning(prompt)
        self._is_reasoning = reasoning_so_far is not None
        if reasoning_so_far == "":
            self._reasoning.note_marker()
        self._call: _OpenCall | None = None
        self._call_ids: set[str] = set()
        self._deltas: list[ReplyDelta] = []

    def feed(self, token: int) -> list[ReplyDelta]:
        """Return what the reply's next token adds."""
        piece = self._stream.feed(token)
        self._text += piece
        return self._parse(is_whole=False, is_cut=False) if piece else []

    def finish(self, is_cut: bool) -> list[ReplyDelta]:
        """Return what was held back. The reply's end also closes a call, unless the reply `is_cut` short."""
        self._text += self._stream.finish()
        deltas = self._parse(is_whole=True, is_cut=is_cut)
        held = (ReplyDelta(reasoning=self._reasoning.finish()), ReplyDelta(text=self._answer.finish()))
        return deltas + [delta for delta in held if delta.text or delta.reasoning]

    def _parse(self, is_whole: bool, is_cut: bool) -> list[ReplyDelta]:
        try:
            has_moved = True
            while has_moved:
                if self._syntax and self._call:
                    has_moved = self._close_call(self._syntax, self._call, is_whole, is_cut)
                else:
                    has_moved = self._pass_text_or_marker(is_whole)
        except TimeoutError:
            raise InputError(
                f"a pattern of the model's response template takes over {PATTERN_SECONDS} seconds on this reply; "
                "use generate, which gives the text unparsed"
            ) from None
        deltas, self._deltas = self._deltas, []
        return deltas

    def _expected_markers(self) -> list[Marker]:
        reply_format = self._format
        if self._is_reasoning:
            return list(filter(None, [reply_format.reasoning_close]))
        markers = [self._syntax.open if self._syntax else None, reply_format.answer_close]
        if not self._answer.has_begun:  # After that, these are what the answer is talking about.
            markers += [reply_format.reasoning_open, reply_format.answer_open]
            if reply_format.answer_open:  # Such a model starts a new turn for each part.
                markers.append(reply_format.anchor)
        return list(filter(None, markers))

    def _pass_text_or_marker(self, is_whole: bool) -> bool:
        """Move past the text before the next marker, or past that marker. Return False if more text must come first."""
        if self._position == len(self._text):
            return False
        found = {marker: marker.find(self._text, self._position, is_whole) for marker in self._expected_markers()}
        first = min((position for position, _ in found.values()), default=len(self._text))
        if first > self._position:
            self._write_to(first)
            return True
        matches = {marker: match for marker, (position, match) in found.items() if position == first and match}
        if len(matches) < sum(position == first for position, _ in found.values()):
            return False
        marker, match = max(matches.items(), key=lambda item: item[1].end())
        if self._syntax and marker is self._syntax.open:
            self._call = _OpenCall(match, searched_to=match.end())
        elif match.end() == first:  # Only a call can do without a marker. Anything else would match here for ever.
            self._write_to(first + 1)
        else:
            self._position = match.end()
            self._is_reasoning = marker is self._format.reasoning_open
            self._answer.note_marker()
            self._reasoning.note_marker()
        return True

    def _write_to(self, end: int) -> None:
        text = self._format.tokens.plain_text(self._text[self._position : end])
        self._position = end
        if sent := (self._reasoning if self._is_reasoning else self._answer).write(text):
            self._deltas.append(ReplyDelta(reasoning=sent) if self._is_reasoning else ReplyDelta(text=sent))

    def _close_call(self, syntax: CallSyntax, call: _OpenCall, is_whole: bool, is_cut: bool) -> bool:
        """Try the next closing marker on the open call. Return False if more text must come first."""
        call.searched_to, closing = syntax.close.find(self._text, call.searched_to, is_whole)
        if closing is None and not is_whole:
            return False
        is_at_end = call.searched_to == len(self._text)
        body = self._text[call.opening.end() : call.searched_to]
        if is_at_end:
            body = self._format.tokens.without_end_token(body)
        groups = call.opening.groupdict() | (closing.groupdict() if closing else {})
        end = closing.end() if closing else len(self._text)
        try:
            calls = [] if is_at_end and is_cut else syntax.read(body, groups, self._tools)
        except ValueError:
            if syntax.quotes_strings and not is_at_end:  # That marker may have been inside a string or an object.
                call.searched_to += 1
                return True
            calls = []
            if call.opening[0]:  # Another call may follow this marker. Without one, it could be this call's argument.
                end = call.opening.end()
        self._call = None
        if calls:
            self._position = end
            self._answer.note_marker()
            self._deltas += [ReplyDelta(tool_call=self._identified(*parsed)) for parsed in calls]
        else:
            self._write_to(max(end, self._position + 1))
        return True

    def _identified(self, name: str, arguments: dict[str, Any], call_id: str | None) -> ToolCall:
        """Return the call with the model's id, or with a hash, so that the same request gets the same reply."""
        if not call_id or call_id in self._call_ids:
            identity = json.dumps([list(map(int, self._prompt)), len(self._call_ids), name, arguments])
            call_id = hashlib.sha256(identity.encode()).hexdigest()[:_ID_CHARACTERS]
        self._call_ids.add(call_id)
        return ToolCall(name, arguments, call_id)
