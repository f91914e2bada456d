"""Deriving from a chat template how the model writes tool calls.

A call has a *body*, which is JSON, Python, or a tag for each argument. What the template writes around the bodies of
one call and of two gives the markers.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from opcarve.errors import InputError
from opcarve.tasks.generate.assistant_turns import (
    CALL_ID,
    KEY,
    NAME,
    OTHER_KEY,
    OTHER_VALUE,
    VALUE,
    Lexemes,
    TurnRenderer,
    common_prefix,
    common_suffix,
    without_suffix,
)
from opcarve.tasks.generate.derived_markers import IDENTIFIER, after_last, pattern_of

_CALL = (NAME, {KEY: VALUE})
_NUMBER = 73915
_QUOTED_VALUE = re.compile(f'"({VALUE}|{OTHER_VALUE})"')
_PYTHON_CALL = re.compile(rf"""(\[\s*)?{NAME}\(\s*{KEY}\s*=\s*(['"]){VALUE}\2\s*\)(?(1)\s*\])""")
_ARGUMENTS_OBJECT = re.compile(rf'\{{\s*("?){KEY}\1\s*:\s*(\S+?){VALUE}(\S+?)\s*\}}')
_AFTER_BRACKET = r"(?<=[}\])])"
"""A body in brackets needs no closing marker: the parser tries each bracket until the syntax is whole."""
_NAME_OUTSIDE = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


@dataclass(frozen=True, kw_only=True)
class _Body:
    """This is the body of the one rendered call, and how to read it."""

    before: Lexemes
    lexemes: Lexemes
    after: Lexemes
    content: str
    content_args: Mapping[str, Any] = field(default_factory=dict)
    transform: Mapping[str, Any] = field(default_factory=lambda: _NAME_OUTSIDE)
    holds_all_calls: bool = False
    beginning: str | None = None
    """The pattern of the body's start, by which a call without an opening marker is found."""
    arguments_open: Lexemes = field(default_factory=list)
    arguments_close: Lexemes = field(default_factory=list)
    """These two stand around the arguments only if there are some."""


def _split(first: Lexemes, between: Lexemes, last: Lexemes) -> tuple[Lexemes, Lexemes, Lexemes]:
    """Return an item's opening, its closing and the separator, given what stands before, between and after two."""
    closing = common_prefix(between, last)
    opening = common_suffix(between[len(closing) :], first)
    return opening, closing, between[len(closing) : len(between) - len(opening)]


def _optional(*choices: Lexemes) -> str:
    patterns = [pattern_of(choice) for choice in choices if choice]
    return rf"(?:\s*(?:{'|'.join(patterns)}))?" if patterns else ""


def _optional_before(lexemes: Lexemes) -> str:
    return rf"(?:{pattern_of(lexemes)}\s*)?" if lexemes else ""


def _paths_to(target: Any, value: Any, path: tuple[str, ...]) -> Iterator[str]:
    """Yield the placeholders, such as `{function.name}`, that find `target` in nested objects."""
    if value == target:
        yield f"{{{'.'.join(path)}}}"
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _paths_to(target, item, (*path, key))


class _CallDerivation:
    """This holds what the steps of the derivation share."""

    def __init__(self, renderer: TurnRenderer, reasoning_close: Lexemes) -> None:
        self._renderer = renderer
        self._reasoning_close = reasoning_close
        self._values_are_json = False
        """Whether each argument's tags hold JSON, so that the quotes around a string are no part of the markers."""
        self._text = renderer.turn_with_calls([_CALL]).reply
        if NAME not in self._text or VALUE not in self._text:
            raise InputError("its chat template does not write the name and the arguments of a call")

    def _trimmed(self, lexemes: Lexemes) -> Lexemes:
        """Return a reply's lexemes without its empty reasoning and its end token."""
        return without_suffix(after_last(lexemes, self._reasoning_close), self._renderer.end_of_answer[-1:])

    def _rendered(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> Lexemes:
        return self._trimmed(self._renderer.lexemes(self._unquoted(self._renderer.turn_with_calls(calls).reply)))

    def _unquoted(self, text: str) -> str:
        return _QUOTED_VALUE.sub(r"\1", text) if self._values_are_json else text

    def _body_at(self, start: int, end: int, **syntax: Any) -> _Body:
        before, body, after = map(self._renderer.lexemes, (self._text[:start], self._text[start:end], self._text[end:]))
        before = after_last(before, self._reasoning_close)
        return _Body(before=before, lexemes=body, after=self._trimmed(after), **syntax)

    def _whole_json(self) -> _Body | None:
        """Return a body that is an object with the name and the arguments, or a list of such."""
        for bracket in re.finditer(r"[\[{]", self._text):
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, bracket.start())
            except ValueError:
                continue
            is_list = isinstance(value, list) and len(value) == 1
            call = value[0] if is_list else value
            root = () if is_list else ("content",)
            name, arguments, call_id = (next(_paths_to(part, call, root), None) for part in (*_CALL, CALL_ID))
            if name and arguments:
                transform = {"type": "function", "function": {"name": name, "arguments": arguments}}
                keys = "|".join(map(re.escape, dict.fromkeys([*call, "type"])))
                return self._body_at(
                    bracket.start(),
                    end,
                    content="json",
                    transform=transform | ({"id": call_id} if call_id else {}),
                    holds_all_calls=is_list,
                    beginning=(r"\[\s*" if is_list else "") + rf'\{{\s*"(?:{keys})"',
                )
        return None

    def _python(self) -> _Body | None:
        """Return a body that is a list of Python's calls, with or without its brackets."""
        found = _PYTHON_CALL.search(self._text)
        if found is None:
            return None
        return self._body_at(
            *found.span(),
            content="python-call-list",
            transform={"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
            holds_all_calls=True,
            beginning=rf"\[\s*{IDENTIFIER}\(" if found[1] else None,
        )

    def _json_arguments(self) -> _Body | None:
        """Return a body that is an object of the arguments alone, which may have bare keys and other quotes."""
        found = _ARGUMENTS_OBJECT.search(self._text)
        if found is None:
            return None
        key_quote, *quotes = found.groups()
        dialect = {"unquoted_keys": not key_quote, "string_delims": [] if quotes == ['"', '"'] else [quotes]}
        return self._body_at(*found.span(), content="json", content_args=dialect)

    def _tags(self) -> _Body:
        """Return a body in which markers stand around each argument's key and value."""
        numeric = self._renderer.turn_with_calls([(NAME, {KEY: _NUMBER})]).reply
        self._values_are_json = f'"{VALUE}"' in self._text and f'"{_NUMBER}"' not in numeric
        value_parser = {"name": "json", "args": {"allow_non_json": True}} if self._values_are_json else None
        one = self._rendered([_CALL])
        two = self._rendered([(NAME, {KEY: VALUE, OTHER_KEY: OTHER_VALUE})])
        is_complete = {NAME, KEY, VALUE} <= set(one) and {VALUE, OTHER_KEY} <= set(two)
        if not is_complete or not one.index(NAME) < one.index(KEY) < one.index(VALUE):
            raise InputError("its chat template writes a call neither as JSON, nor as Python, nor with tags")
        key_at, value_at = one.index(KEY), one.index(VALUE)
        between = two[two.index(VALUE) + 1 : two.index(OTHER_KEY)]
        key_open, value_close, separator = _split(one[:key_at], between, one[value_at + 1 :])
        before, after = one[: key_at - len(key_open)], one[value_at + 1 + len(value_close) :]

        without_arguments = self._rendered([(NAME, {})])
        head = common_prefix(before, without_arguments)
        tail = common_suffix(after, without_arguments[len(head) :])
        pattern = self._argument_pattern(key_open, one[key_at + 1 : value_at], value_close, separator)
        return _Body(
            before=head,
            lexemes=one[len(head) : len(one) - len(tail)],
            after=tail,
            content="xml-inline",
            content_args={"tag_pattern": pattern, "value_parser": value_parser},
            arguments_open=before[len(head) :],
            arguments_close=after[: len(after) - len(tail)],
        )

    def _argument_pattern(self, key_open: Lexemes, key_close: Lexemes, value_close: Lexemes, separator: Lexemes) -> str:
        """Return the pattern of one argument. Only the template's own whitespace is taken off its value."""
        numeric_close = after_last(self._rendered([(NAME, {KEY: _NUMBER})]), [*key_open, KEY])
        names_of_type = {word: r"\w+" for word in key_close if word.isalpha() and word not in numeric_close}
        before, _, after = self._unquoted(self._text).partition(VALUE)
        spaces = (before[len(before.rstrip()) :], after[: len(after) - len(after.lstrip())])
        space_before, space_after = (f"(?:{re.escape(space)})?" if space else "" for space in spaces)

        key = r'(?P<key>[^\s<>"][^\n<>"]*?)'
        next_key = pattern_of(key_open)
        # An argument that the model left unclosed must not swallow the next one.
        character = f"(?:(?!{next_key}).)" if "<" in next_key else "."
        ending = rf"(?:{pattern_of(separator) or chr(10)}|\s*\Z)"
        if value_close:  # A value may hold its own closing marker, unless another argument seems to follow.
            ending = rf"{space_after}{pattern_of(value_close)}{_optional(separator)}(?=\s*(?:{next_key}|\Z))"
        opening = pattern_of([*key_open, OTHER_KEY, *key_close], {OTHER_KEY: key} | names_of_type)
        return f"{opening}{space_before}(?P<value>{character}*?){ending}"

    def _between_calls(self, body: _Body) -> Lexemes | None:
        """Return what stands between the bodies of two calls, or None if the template writes only one."""
        with suppress(InputError):
            two = self._rendered([_CALL, _CALL])
            if two.count(VALUE) == 2:
                return two[len(body.before) + len(body.lexemes) : len(two) - len(body.lexemes) - len(body.after)]
        return None

    def as_stored(self) -> dict[str, Any]:
        """Return the data of a `CallSyntax`."""
        body = self._whole_json() or self._python() or self._json_arguments() or self._tags()
        between = self._between_calls(body)
        opening, closing = body.before, body.after
        separator: Lexemes = []
        if between is not None and (not body.holds_all_calls or any(map(self._renderer.is_tag, between))):
            opening, closing, separator = _split(body.before, between, body.after)
        all_open, all_close = without_suffix(body.before, opening), body.after[len(closing) :]

        groups = {NAME: f"(?P<name>{IDENTIFIER})", CALL_ID: f"(?P<id>{IDENTIFIER})"}
        open_pattern = pattern_of(opening, groups) + _optional(body.arguments_open)
        if opening[:1] in ([], [NAME], [CALL_ID]):
            if body.beginning is None:
                raise InputError("nothing in its chat template marks the start of a call")
            open_pattern += f"(?={body.beginning})"
        close_pattern = _optional_before(body.arguments_close) + (pattern_of(closing) or _AFTER_BRACKET)
        return {
            "open": _optional_before(all_open) + open_pattern,
            "close": close_pattern + _optional(separator, all_close),
            "content": body.content,
            "content_args": dict(body.content_args),
            "transform": dict(body.transform) | ({"id": "{id}"} if CALL_ID in opening else {}),
            "transform_each": body.holds_all_calls,
        }


def derive_calls(renderer: TurnRenderer, reasoning_close: Lexemes) -> dict[str, Any]:
    """Return the data of a `CallSyntax` for the calls that a chat template writes, or raise InputError with why not."""
    return _CallDerivation(renderer, reasoning_close).as_stored()
