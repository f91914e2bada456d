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


def _clean_spaces(text: str) -> str:
    for spaced in _CLEANED_SPACES:
        text = text.replace(spaced, spaced.strip())
    return text


class Detokenizer:
    """A detokenizer gives the text of transformers' `decode`, by default with `skip_special_tokens=True`."""

    def __init__(self, tokenizer: "Tokenizer", cleans_spaces: bool, skips_special_tokens: bool = True) -> None:
        self.tokenizer = tokenizer
        self.cleans_spaces = cleans_spaces
        self.skips_special_tokens = skips_special_tokens

    def text(self, tokens: Sequence[int]) -> str:
        """Return the whole text of the tokens."""
        text = self.tokenizer.decode(tokens, skip_special_tokens=self.skips_special_tokens)
        return _clean_spaces(text) if self.cleans_spaces else str(text)

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """Yield pieces of text as the tokens come. They join to `text`, and none ends inside a character."""
        stream = TextStream(self)
        yield from filter(None, map(stream.feed, tokens))
        if rest := stream.finish():
            yield rest


class TextStream:
    """A text stream is fed one reply's tokens, and gives each piece of its text as soon as no token can change it."""

    def __init__(self, detokenizer: Detokenizer) -> None:
        from tokenizers.decoders import DecodeStream

        self._detokenizer = detokenizer
        self._decode_stream = DecodeStream(skip_special_tokens=detokenizer.skips_special_tokens)
        self._tokens: list[int] = []
        self._raw_text = ""
        self._decoded_tokens = 0
        self._sent_characters = 0

    def _ends_byte_run(self, token: int) -> bool:
        """Return whether the token ends a run of byte tokens, which is decoded as one. One without text does not."""
        spelling = self._detokenizer.tokenizer.id_to_token(token)
        return bool(spelling and not _BYTE_TOKEN.fullmatch(spelling) and self._detokenizer.text([token]))

    def feed(self, token: int) -> str:
        """Return the text that the token settles, which may be empty."""
        self._tokens.append(token)
        if not self._ends_byte_run(token):
            return ""
        new_tokens = self._tokens[self._decoded_tokens :]
        self._raw_text += self._decode_stream.step(self._detokenizer.tokenizer, new_tokens) or ""
        self._decoded_tokens = len(self._tokens)
        settled = self._raw_text
        if self._detokenizer.cleans_spaces:
            settled = _clean_spaces(settled)[:-_UNSETTLED_CHARACTERS]
        piece = settled[self._sent_characters :]
        self._sent_characters += len(piece)
        return piece

    def finish(self) -> str:
        """Return the text that is still held back."""
        return self._detokenizer.text(self._tokens)[self._sent_characters :]
