"""A reply's tokens to its text, whole or piece by piece."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_CLEANED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
"""transformers' clean_up_tokenization_spaces drops the spaces of each."""
_REACH_OF_CLEANING = 8
"""So many characters at the end of a text may still change when more follow."""
_BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class Spelling:
    def __init__(self, tokenizer: "Tokenizer", cleans_spaces: bool) -> None:
        self._tokenizer, self._cleans_spaces = tokenizer, cleans_spaces

    def _cleaned(self, text: str) -> str:
        for each in _CLEANED if self._cleans_spaces else ():
            text = text.replace(each, each.strip())
        return text

    def text(self, tokens: Sequence[int]) -> str:
        return self._cleaned(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def _is_complete(self, token: int) -> bool:
        """A run of byte tokens is decoded as one, and a token without text does not end it."""
        return not _BYTE.fullmatch(self._tokenizer.id_to_token(token) or "<0x00>") and bool(self.text([token]))

    def pieces(self, tokens: Iterable[int]) -> Iterator[str]:
        """They join to `text`, and none ends inside a character."""
        from tokenizers.decoders import DecodeStream

        stream, seen, decoded, raw, sent = DecodeStream(skip_special_tokens=True), [], 0, "", 0
        for token in tokens:
            seen.append(token)
            if self._is_complete(token):
                raw, decoded = raw + (stream.step(self._tokenizer, seen[decoded:]) or ""), len(seen)
                settled = self._cleaned(raw)[:-_REACH_OF_CLEANING] if self._cleans_spaces else raw
                if piece := settled[sent:]:
                    sent += len(piece)
                    yield piece
        if rest := self.text(seen)[sent:]:
            yield rest
