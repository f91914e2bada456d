"""Turning a reply's tokens into text, whole or as a stream."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_CLEANED_SPACES = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
"""transformers' `clean_up_tokenization_spaces` drops the spaces in each of these."""
_UNSETTLED_CHARACTERS = 8
"""Cleaning up spaces may still change this many characters at the end of a text when more tokens follow."""
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class Detokenizer:
    """A detokenizer gives the text of transformers' `decode` with `skip_special_tokens=True`."""

    def __init__(self, tokenizer: "Tokenizer", cleans_spaces: bool) -> None:
        self._tokenizer = tokenizer
        self._cleans_spaces = cleans_spaces

    def _clean_spaces(self, text: str) -> str:
        if self._cleans_spaces:
            for spaced in _CLEANED_SPACES:
                text = text.replace(spaced, spaced.strip())
        return text

    def text(self, tokens: Sequence[int]) -> str:
        """Return the whole text of the tokens."""
        return self._clean_spaces(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def _ends_byte_run(self, token: int) -> bool:
        """Return whether the token ends a run of byte tokens, which is decoded as one. One without text does not."""
        spelling = self._tokenizer.id_to_token(token)
        return bool(spelling and not _BYTE_TOKEN.fullmatch(spelling) and self.text([token]))

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """Yield pieces of text as the tokens come. They join to `text`, and none ends inside a character."""
        from tokenizers.decoders import DecodeStream

        decode_stream = DecodeStream(skip_special_tokens=True)
        seen: list[int] = []
        raw_text = ""
        decoded_tokens = sent_characters = 0
        for token in tokens:
            seen.append(token)
            if not self._ends_byte_run(token):
                continue
            raw_text += decode_stream.step(self._tokenizer, seen[decoded_tokens:]) or ""
            decoded_tokens = len(seen)
            settled = self._clean_spaces(raw_text)[:-_UNSETTLED_CHARACTERS] if self._cleans_spaces else raw_text
            if piece := settled[sent_characters:]:
                sent_characters += len(piece)
                yield piece
        if rest := self.text(seen)[sent_characters:]:
            yield rest
