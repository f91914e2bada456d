"""Choosing a model's reply format, by a round trip of seeded messages through its chat template and the parser.

The checkpoint's response template is tried first, and then the markers that are derived from the chat template.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import regex
from tokenizers import Tokenizer

from opcarve.errors import InputError, first_line
from opcarve.runtime.tasks.generate.chat_template import symbols_of
from opcarve.runtime.tasks.generate.reply_format import ReplyFormat
from opcarve.runtime.tasks.generate.reply_parser import ReplyParser
from opcarve.runtime.tasks.generate.tool_calls import parameters_by_tool
from opcarve.tasks.generate.assistant_turns import (
    ANSWER,
    KEY,
    NAME,
    OTHER_KEY,
    REASONING,
    VALUE,
    Turn,
    TurnRenderer,
)
from opcarve.tasks.generate.derived_calls import derive_calls
from opcarve.tasks.generate.derived_markers import DerivedMarkers, derive_markers, turn_with_reasoning
from opcarve.tasks.generate.response_template import read_response_template

Calls = Sequence[tuple[str, Mapping[str, Any]]]


def _tool(name: str, **types: str) -> dict[str, Any]:
    properties = {key: {"type": kind, "description": f"The {key}."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    return {"type": "function", "function": {"name": name, "description": "Does a job.", "parameters": parameters}}


_TOOLS = [
    _tool(NAME, **{KEY: "string", OTHER_KEY: "string"}),
    _tool("next_ferry", port="string", seats="integer", fare="number", car="boolean", stops="array", fleet="object"),
    _tool("ping"),
    _tool("files.write-v2", path="string", text="string"),
]
_PLAIN_CALL: Calls = [("next_ferry", {"port": "Oban", "seats": 2})]
_REQUIRED_CALLS: dict[str, Calls] = {
    "a call": _PLAIN_CALL,
    "a call without arguments": [("ping", {})],
    "a call with numbers": [("next_ferry", {"seats": -30, "fare": 12.5, "car": False})],
    "a call with Unicode": [("next_ferry", {"port": "Tórshavn, 港 ⛴"})],
    "a call with nested values": [("next_ferry", {"stops": ["Mull", [1, True]], "fleet": {"ship": {"decks": [2.5]}}})],
}
_SEVERAL_CALLS: Calls = [*_PLAIN_CALL, ("ping", {}), ("next_ferry", {"port": "Uig"})]
_QUOTED_CALL: Calls = [("next_ferry", {"port": '"St Mary\'s",\nor {the} [next] <one>'})]
"""Some templates do not escape strings. Such a call may stay text, but must not come back as another call."""
_AMBIGUOUS_CALL: Calls = [("files.write-v2", {"path": "12", "text": "  C:\\new\\\n"})]
"""Not every syntax can carry this name and these strings, so they only decide between two formats that pass."""
_NO_MARKERS = {"anchor": None, "reasoning": None, "answer": {"open": None, "close": None}, "calls": None}


@dataclass(frozen=True)
class _Message:
    """This is what a reply says, in a form that compares as JSON does: 1 is not True, and keys have no order."""

    text: str = ""
    reasoning: str = ""
    calls: str = "[]"


def _as_json(calls: Calls) -> str:
    return json.dumps(calls, sort_keys=True)


def _parse(data: Mapping[str, Any], turn: Turn, tokenizer: Tokenizer) -> _Message | None:
    """Return what the build's parser makes of a turn, or None if the format itself is unsound."""
    prompt, reply = (tokenizer.encode(text, add_special_tokens=False).ids for text in (turn.prompt, turn.reply))
    try:
        parser = ReplyParser(ReplyFormat(data, tokenizer), prompt, parameters_by_tool(_TOOLS))
        deltas = [delta for token in reply for delta in parser.feed(token)] + parser.finish(is_cut=False)
    except (regex.error, ValueError, LookupError, TypeError, AttributeError, TimeoutError):
        return None  # transformers checks little of a template's `content_args` until it parses with them.
    return _Message(
        text="".join(delta.text for delta in deltas).strip(),
        reasoning="".join(delta.reasoning for delta in deltas).strip(),
        calls=_as_json([(delta.tool_call.name, delta.tool_call.arguments) for delta in deltas if delta.tool_call]),
    )


def _choose_markers(
    candidates: Sequence[Mapping[str, Any]], renderer: TurnRenderer, tokenizer: Tokenizer
) -> Mapping[str, Any]:
    """Return the first format that gives back an answer, reasoning, and reasoning that is cut short."""
    expected = {renderer.turn({"content": ANSWER}): _Message(ANSWER)}
    if turn := turn_with_reasoning(renderer):
        cut_short = Turn(turn.prompt, turn.reply.partition(REASONING)[0] + REASONING)
        expected |= {turn: _Message(ANSWER, REASONING), cut_short: _Message(reasoning=REASONING)}
    for data in candidates:
        if all(_parse(data, turn, tokenizer) == message for turn, message in expected.items()):
            return data
    return _NO_MARKERS


class _CallRoundTrip:
    """This renders seeded calls with the chat template, and parses them back."""

    def __init__(self, renderer: TurnRenderer, tokenizer: Tokenizer) -> None:
        self._renderer = renderer
        self._tokenizer = tokenizer

    def _cases(self) -> Iterator[tuple[str, Turn, _Message]]:
        """Yield the turns that must come back. A template need not write several calls, or text beside a call."""
        for label, calls in _REQUIRED_CALLS.items():
            yield label, self._renderer.turn_with_calls(calls), _Message(calls=_as_json(calls))
        with suppress(InputError):
            turn = self._renderer.turn_with_calls(_SEVERAL_CALLS)
            if "Oban" in turn.reply and "Uig" in turn.reply:
                yield "several calls", turn, _Message(calls=_as_json(_SEVERAL_CALLS))
        with suppress(InputError):
            turn = self._renderer.turn_with_calls(_PLAIN_CALL, reasoning=REASONING)
            if REASONING in turn.reply:
                yield "a call after reasoning", turn, _Message(reasoning=REASONING, calls=_as_json(_PLAIN_CALL))

    def parsed_calls(self, data: Mapping[str, Any], calls: Calls) -> str | None:
        """Return the calls that come back, as JSON."""
        message = _parse(data, self._renderer.turn_with_calls(calls), self._tokenizer)
        return message.calls if message else None

    def failure(self, data: Mapping[str, Any]) -> str | None:
        """Return the label of the first case that does not come back, or None if all do."""
        for label, turn, message in self._cases():
            if _parse(data, turn, self._tokenizer) != message:
                return label
        if self.parsed_calls(data, _QUOTED_CALL) not in (_as_json(_QUOTED_CALL), _as_json([])):
            return "a call with quotes and a newline"
        return None

    def agrees_with_transformers(self, reference_tokenizer: Any) -> bool:
        """Return whether `parse_response` reads a seeded call from the checkpoint's response template too."""
        turn = self._renderer.turn_with_calls(_PLAIN_CALL)
        try:
            calls = reference_tokenizer.parse_response(turn.reply, prefix=turn.prompt, tools=_TOOLS)["tool_calls"]
            functions = [call.get("function", call) for call in (calls if isinstance(calls, list) else [calls])]
            return _as_json([(call["name"], call["arguments"]) for call in functions]) == _as_json(_PLAIN_CALL)
        except Exception:  # A template may make it raise anything.
            return False


def _choose_calls(
    markers: Mapping[str, Any],
    stated: Mapping[str, Any] | None,
    derived: DerivedMarkers,
    renderer: TurnRenderer,
    tokenizer: Tokenizer,
    reference_tokenizer: Any,
) -> Mapping[str, Any]:
    """Return the format with a syntax of calls that passes the round trip, or raise InputError with the cause."""
    round_trip = _CallRoundTrip(renderer, tokenizer)
    passing = []
    if stated and stated["calls"]:
        data = {**markers, "calls": stated["calls"]}
        if round_trip.failure(data) is None and round_trip.agrees_with_transformers(reference_tokenizer):
            passing.append(data)
    try:
        data = {**markers, "calls": derive_calls(renderer, derived.reasoning_close)}
        if failure := round_trip.failure(data):
            raise InputError(f"{failure} cannot be read back from what its chat template writes")
        passing.append(data)
    except InputError:
        if not passing:
            raise
    return max(passing, key=lambda data: round_trip.parsed_calls(data, _AMBIGUOUS_CALL) == _as_json(_AMBIGUOUS_CALL))


def _needs_arguments_as_json(source: str, variables: Mapping[str, Any], tokenizer: Tokenizer) -> bool:
    """Return whether the template fails on a call's arguments as a dict, and takes them as a string of JSON."""

    def renders(arguments_as_json: bool) -> bool:
        try:
            TurnRenderer(source, variables, tokenizer, arguments_as_json).turn_with_calls([(NAME, {KEY: VALUE})])
        except InputError:
            return False
        return True

    return not renders(arguments_as_json=False) and renders(arguments_as_json=True)


def reply_settings(chat: Mapping[str, Any], tokenizer: Tokenizer, reference_tokenizer: Any) -> dict[str, Any]:
    """Return the chat's settings for replies: their format if they have markers, and any cause to refuse tools."""
    variables = chat["special_tokens"] | {"tools": _TOOLS}
    arguments_as_json = _needs_arguments_as_json(chat["tool_use"], variables, tokenizer)
    template = getattr(reference_tokenizer, "response_template", None)
    stated = None if template is None else read_response_template(template)
    data: Mapping[str, Any] = _NO_MARKERS
    reads_tools = "tools" in symbols_of(chat["tool_use"]).variables
    refusal = None
    try:
        renderer = TurnRenderer(chat["default"], chat["special_tokens"], tokenizer)
        derived = derive_markers(renderer)
        candidates = [derived.as_stored()]
        if stated:
            candidates.insert(
                0, stated | {"reasoning": stated["reasoning"] or candidates[0]["reasoning"], "calls": None}
            )
        data = _choose_markers(candidates, renderer, tokenizer)
        if reads_tools:
            renderer = TurnRenderer(chat["tool_use"], variables, tokenizer, arguments_as_json)
            data = _choose_calls(data, stated, derived, renderer, tokenizer, reference_tokenizer)
    except InputError as error:
        cause = f"its chat template fails ({first_line(error.__cause__)})" if error.__cause__ else str(error)
        refusal = (
            f"the model's tool calls cannot be parsed, because {cause}; "
            "give template_variables={'tools': ...} instead, and read the calls from the text"
        )
    if not reads_tools:
        refusal = "the model's chat template does not read tools; leave them out, or describe them in a message"
    has_markers = data["reasoning"] or data["answer"]["open"] or data["calls"]
    return {
        "reply_format": data if has_markers else None,
        "tools_refusal": refusal,
        "arguments_as_json": arguments_as_json,
    }
