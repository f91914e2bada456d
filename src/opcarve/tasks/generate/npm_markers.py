"""The markers of a model's reasoning and answer, as js/reply_parser.js takes them."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from opcarve.runtime.tasks.generate.markers import MARK
from opcarve.runtime.tasks.generate.reply_format import ReplyFormat

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_MARKERS = ("anchor", "reasoning_open", "reasoning_close", "answer_open", "answer_close")
_ESCAPES = {
    "s": r"\p{White_Space}",
    "S": r"\P{White_Space}",
    "d": r"\p{Nd}",
    "D": r"\P{Nd}",
    "w": r"\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}",
    **{letter: f"\\{letter}" for letter in "fnrtv"},
}
"""What an escaped letter is inside a character class of JavaScript, whose own classes are not Unicode's."""
_OUTSIDE_CLASSES = {r"\A": "^", r"\Z": "$", "$": r"(?=\n?$)"}
_TO_TRANSLATE = re.compile(r"(?P<set>\[(?:\\.|[^\\\]])+\])|(?P<group>\(\?P<\w+>)|\\.|\$", re.DOTALL)


def _code_point(character: str) -> str:
    return f"\\u{{{ord(character):x}}}"


def _escape_in_class(escape: re.Match[str]) -> str:
    """Translate an escape, or raise KeyError if it is a letter or a digit that JavaScript reads otherwise."""
    character = escape[0][1]
    return _ESCAPES[character] if character.isalnum() else _code_point(character)


def _translated(part: re.Match[str]) -> str:
    if part["set"]:
        return re.sub(r"(?s)\\.", _escape_in_class, part["set"])
    if part["group"]:
        return "(?:"
    return _OUTSIDE_CLASSES.get(part[0]) or f"[{_escape_in_class(part)}]"


def javascript_pattern(pattern: str) -> str | None:
    """Return a Python pattern for JavaScript's flags `su`, or None if it has an escape that cannot be translated.

    Under those flags JavaScript refuses the rest of the syntax that it does not share, such as atomic groups.
    """
    try:
        return _TO_TRANSLATE.sub(_translated, pattern).replace(MARK, _code_point(MARK))
    except KeyError:
        return None


def marker_settings(data: Mapping[str, Any] | None, tokenizer: "Tokenizer") -> dict[str, Any] | None:
    """Return the settings of a stored reply format, or None if it marks neither reasoning nor the answer."""
    reply_format = ReplyFormat(data, tokenizer) if data else None
    if reply_format is None or not (reply_format.reasoning_open or reply_format.answer_open):
        return None
    tokens = reply_format.tokens
    markers = {name: marker for name in _MARKERS if (marker := getattr(reply_format, name))}
    hidden = [spelling for token, spelling in tokens.spellings.items() if token in tokens.special]
    any_hidden = "|".join("".join(map(_code_point, spelling)) for spelling in sorted(hidden, key=len, reverse=True))
    return {
        "markers": {name: javascript_pattern(marker.pattern.pattern) for name, marker in markers.items()},
        "spellings": sorted(tokens.spellings.items()),
        "special_tokens": sorted(tokens.special),
        "marked_hidden": f"{_code_point(MARK)}(?:{any_hidden})?",
    }
