"""Finding the markers in a reply while it grows: the texts, such as `<think>`, that open and close its parts.

Markers are found in *marked text*. That is the reply's text with `MARK` before each added token that a marker names.
The markers' patterns get the same mark, so a token that the model only spells out with other tokens matches none.
"""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

import regex

from .detokenizer import Detokenizer, TextStream

if TYPE_CHECKING:
    from tokenizers import Tokenizer

MARK = "\udfff"
"""No tokenizer decodes to a lone surrogate, so no reply can forge the mark."""
PATTERN_SECONDS = 10
"""The most time that one search may take. A checkpoint's patterns are a stranger's code."""
_METACHARACTERS = frozenset(r"\.^$*+?()[|")


def can_be_marker(content: str) -> bool:
    """Return whether an added token looks like markup. Some vocabularies also add words, or runs of spaces."""
    return len(content) > 2 and not content[0].isalnum() and not content[0].isspace()


def _as_written_in_pattern(content: str) -> str:
    """Return a pattern that finds a token in the source of another pattern, whichever characters that escapes."""
    escapes = (r"\\" if character in _METACHARACTERS else r"\\?" for character in content)
    return "".join(escape + regex.escape(character) for escape, character in zip(escapes, content, strict=True))


def _any_of(patterns: Iterable[str]) -> str:
    return "|".join(sorted(patterns, key=len, reverse=True)) or "(?!)"


class MarkerTokens:
    """These are the added tokens that a reply format names, and the conversions to and from marked text."""

    def __init__(self, tokenizer: "Tokenizer", patterns: Iterable[str]) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        unescaped = "\0".join(patterns).replace("\\", "")
        self.spellings: dict[int, str] = {
            token: entry.content
            for token, entry in added.items()
            if entry.content in unescaped and (entry.special or can_be_marker(entry.content))
        }
        self.special = frozenset(token for token, entry in added.items() if entry.special)
        self._hidden = {spelling for token, spelling in self.spellings.items() if token in self.special}
        self._marked_hidden = regex.compile(f"{MARK}(?:{_any_of(map(regex.escape, self._hidden))})?")
        written = _any_of(map(_as_written_in_pattern, self.spellings.values()))
        self._in_pattern = regex.compile(rf"(?<!\?P)(?:{written})")  # A group's name may be spelled like a token.

    def mark_pattern(self, pattern: str) -> str:
        """Return the pattern for marked text."""
        return self._in_pattern.sub(lambda token: MARK + token[0], pattern)

    def marked_text(self, tokens: Sequence[int]) -> str:
        """Return the marked text of a whole prompt."""
        pieces = []
        for are_markers, run in groupby(tokens, self.spellings.__contains__):
            if are_markers:
                pieces += [MARK + self.spellings[token] for token in run]
            else:
                pieces.append(self.tokenizer.decode(list(run), skip_special_tokens=True))
        return "".join(pieces)

    def plain_text(self, marked: str) -> str:
        """Return the text as a user gets it: without marks, and without special tokens."""
        return self._marked_hidden.sub("", marked)

    def without_end_token(self, marked: str) -> str:
        """Return the marked text without the special token that ends it, if one does."""
        before, mark, last = marked.rstrip().rpartition(MARK)
        return before if mark and last in self._hidden else marked


class MarkedTextStream:
    """This is a `TextStream` that gives marked text. It never cleans up spaces, which would change a call's strings."""

    def __init__(self, tokens: MarkerTokens) -> None:
        self._tokens = tokens
        self._detokenizer = Detokenizer(tokens.tokenizer, cleans_spaces=False, skips_special_tokens=False)
        self._stream = TextStream(self._detokenizer)

    def feed(self, token: int) -> str:
        """Return the marked text that the token settles."""
        if token not in self._tokens.spellings:
            return "" if token in self._tokens.special else self._stream.feed(token)
        held_back = self._stream.finish()
        self._stream = TextStream(self._detokenizer)
        self._stream.feed(token)  # SentencePiece would drop a space from the start of the new stream.
        return held_back + MARK + self._tokens.spellings[token]

    def finish(self) -> str:
        """Return the text that is still held back."""
        return self._stream.finish()


class Marker:
    """A marker is a regular expression that is searched for in a text whose end may be yet to come."""

    def __init__(self, pattern: str) -> None:
        # The parser drops the whitespace around markers itself. A leading `\s*` would make a search quadratic.
        pattern = regex.sub(r"^\\s\*(?![?+])|(?<!\\)\\s\*$", "", pattern)
        self.pattern = regex.compile(pattern, regex.DOTALL)
        # `regex` prefers a whole match to a partial one that could grow longer. This pattern has no whole match, so
        # it shows where the matcher first runs into the end of the text before it has made up its mind.
        self._undecided = regex.compile(f"(?>{pattern})(?!)", regex.DOTALL)

    def find(self, text: str, start: int, is_whole: bool) -> tuple[int, regex.Match[str] | None]:
        """Return where the marker is or could yet begin, or else the text's length, and its match if that is sure."""
        match = self.pattern.search(text, start, timeout=PATTERN_SECONDS)
        position = len(text) if match is None else match.start()
        if is_whole:
            return position, match
        partial = self._undecided.search(text, start, partial=True, timeout=PATTERN_SECONDS)
        if partial is not None and partial.start() <= position:
            return partial.start(), None
        may_need_end = match is not None and match.end() == len(text)  # It may have matched `$`.
        return position, None if may_need_end else match
