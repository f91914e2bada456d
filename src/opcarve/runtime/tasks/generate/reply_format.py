"""How a model marks the parts of its replies, as task.json stores it.

The data is a response template of transformers, reduced to what a `Reply` holds. Every marker is a regular expression.

    anchor      what precedes the assistant's turn in a prompt
    reasoning   {open, close}, or None
    answer      {open, close}, either of which may be None
    calls       {open, close, content, content_args, transform, transform_each}, or None
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import regex

from .arguments import cast_arguments, read_json, read_python, to_standard_json
from .markers import MARK, PATTERN_SECONDS, Marker, MarkerTokens
from .tool_calls import OfferedTools

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_PLACEHOLDER = re.compile(r"\{(\w+(?:\.\w+)*)\}")
_BETWEEN_ARGUMENTS = re.compile(r"(?:[\s,]|</[^<>]*>)*")
"""What a pattern for arguments may leave unmatched. Anything else may be an argument, which must not be lost."""

ParsedCall = tuple[str, dict[str, Any], str | None]
"""A tool's name, the arguments, and the call's id if the model wrote one."""


def _strings_in(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _strings_in(item)


def _literal_text(pattern: str) -> str | None:
    """Return the text of a pattern that is literal but for optional whitespace, or None for any other."""
    text = re.sub(r"\\s\*|\\(.)", r"\1", pattern, flags=re.DOTALL)
    return text if regex.fullmatch(pattern, text) else None


def _filled(transform: Any, scope: Mapping[str, Any]) -> Any:
    """Return a transform with its placeholders, such as `{content.name}`, looked up. One that is missing is None."""
    if isinstance(transform, dict):
        return {key: _filled(item, scope) for key, item in transform.items()}
    placeholder = _PLACEHOLDER.fullmatch(transform) if isinstance(transform, str) else None
    if placeholder is None:
        return transform
    value: Any = scope
    for key in placeholder[1].split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


class CallSyntax:
    """This reads the tool calls that stand between an opening marker and a closing one."""

    def __init__(self, data: Mapping[str, Any], tokens: MarkerTokens) -> None:
        self._data = data
        self._tokens = tokens
        self.open = Marker(tokens.mark_pattern(data["open"]))
        self.close = Marker(tokens.mark_pattern(data["close"] or "(?!)"))
        self.quotes_strings = data["content"] != "xml-inline"
        """Whether strings are quoted, as in JSON. Only then can one be told to hold the closing marker."""
        if not self.quotes_strings:
            self._argument = regex.compile(tokens.mark_pattern(data["content_args"]["tag_pattern"]), regex.DOTALL)

    def _read_tags(self, body: str, options: Mapping[str, Any]) -> dict[str, Any]:
        unmatched = self._argument.sub("", body, timeout=PATTERN_SECONDS)
        if not _BETWEEN_ARGUMENTS.fullmatch(unmatched.replace(MARK, "")):
            raise ValueError("some text is no argument")
        parser_by = options.get("value_parser_by") or {"group": None, "parsers": {}}
        arguments = {}
        for tag in self._argument.finditer(body):
            key = tag["key"].replace(MARK, "")
            if key in arguments:
                raise ValueError("an argument is given twice")
            parser = parser_by["parsers"].get(tag.groupdict().get(parser_by["group"]), options.get("value_parser"))
            parser = parser or {"args": {"strip": False}}
            arguments[key] = self._read(tag["value"] or "", parser.get("name", "text"), parser.get("args", {}))
        return arguments

    def _read(self, body: str, content: str, options: Mapping[str, Any]) -> Any:
        """Return the value of marked text, by one of the content parsers that response templates name."""
        text = body.replace(MARK, "")
        if content == "xml-inline":
            return self._read_tags(body, options)
        if content == "python-call-list":
            return read_python(text if text.lstrip().startswith("[") else f"[{text.strip()}]")
        if content == "text":
            return text.strip() if options.get("strip", True) else text
        delimiters = [
            [self._tokens.mark_pattern(re.escape(quote)) for quote in pair] for pair in options.get("string_delims", [])
        ]
        try:
            return read_json(to_standard_json(body, delimiters, options.get("unquoted_keys", False)).replace(MARK, ""))
        except ValueError:
            if options.get("allow_non_json"):
                return text.strip()
            raise

    def _to_call(self, call: Any, source: Any, tools: OfferedTools) -> ParsedCall | None:
        """Return what a transformed value calls, or None if that is none of the tools."""
        function = call.get("function", call) if isinstance(call, dict) else None
        name = function.get("name") if isinstance(function, dict) else None
        if function is None or not isinstance(name, str) or name not in tools:
            return None
        arguments = function.get("arguments")
        if isinstance(arguments, str):
            arguments = read_json(arguments)
        elif arguments is None and isinstance(source, dict) and list(source.values()) == [name]:
            arguments = {}
        if not isinstance(arguments, dict):
            return None
        call_id = call.get("id") if isinstance(call.get("id"), str) else None
        return name, cast_arguments(arguments, tools[name], self.quotes_strings), call_id

    def read(self, body: str, groups: Mapping[str, str | None], tools: OfferedTools) -> list[ParsedCall]:
        """Return the calls in `body`, given the markers' named `groups`, or none unless all are calls to `tools`.

        A ValueError says that the syntax is wrong, which more text may mend.
        """
        content = self._read(body, self._data["content"], self._data["content_args"])
        scope = {name: text.replace(MARK, "") for name, text in groups.items() if text is not None}
        transform = self._data["transform"]
        sources = content if isinstance(content, list) else [content]
        calls = []
        for source in sources:
            names = source if self._data["transform_each"] and isinstance(source, dict) else {"content": source}
            call = self._to_call(source if transform is None else _filled(transform, scope | names), source, tools)
            if call is None:
                return []
            calls.append(call)
        return calls


class ReplyFormat:
    """A reply format holds a model's markers, compiled for its tokenizer."""

    def __init__(self, data: Mapping[str, Any], tokenizer: "Tokenizer") -> None:
        self.tokens = MarkerTokens(tokenizer, _strings_in(dict(data)))

        def marker(pattern: str | None) -> Marker | None:
            return None if pattern is None else Marker(self.tokens.mark_pattern(pattern))

        reasoning = data["reasoning"] or {"open": None, "close": None}
        self.anchor = marker(data["anchor"])
        self.reasoning_open = marker(reasoning["open"])
        self.reasoning_close = marker(reasoning["close"])
        self.answer_open = marker(data["answer"]["open"])
        self.answer_close = marker(data["answer"]["close"])
        self.calls = CallSyntax(data["calls"], self.tokens) if data["calls"] else None
        self.reasoning_close_text: str | None = reasoning["close"] and _literal_text(reasoning["close"])
        """A text that closes the reasoning, unless the marker's pattern is too involved to tell one."""

    def open_reasoning(self, prompt: Sequence[int]) -> str | None:
        """Return the reasoning that the prompt leaves open, or None. Many chat templates open it, with no text."""
        if self.reasoning_open is None or self.reasoning_close is None:
            return None
        text = self.tokens.marked_text(prompt)

        def last_end(marker: Marker | None) -> int:
            matches = marker.pattern.finditer(text, timeout=PATTERN_SECONDS) if marker else ()
            return max((match.end() for match in matches), default=-1)

        opened = last_end(self.reasoning_open)
        if opened <= last_end(self.reasoning_close):
            return None
        reasoning = self.tokens.plain_text(text[opened:]).strip()
        # A marker that is no token of its own may also be what a user typed in an earlier turn.
        return reasoning if 0 <= last_end(self.anchor) < opened or not text[opened:].strip() else None
