"""The bytes that each token adds to a text, which stop strings and grammars are matched against."""

import json
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
"""How SentencePiece's byte fallback spells one byte."""
_PREFIX = "abcdef"
"""A token is decoded after this text, since decoders treat the first token differently. It is transformers' choice."""


def _byte_level_alphabet() -> dict[str, int]:
    """Return the byte for each character of byte-level BPE, which moves the unprintable bytes to U+0100 and on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    moved = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + index): byte for index, byte in enumerate(moved)}


def _decoder_types(tokenizer: "Tokenizer") -> set[str]:
    """Return the type of the tokenizer's decoder, and of every decoder in it."""
    pending = [] if tokenizer.decoder is None else [json.loads(tokenizer.decoder.__getstate__())]
    types = set()
    while pending:
        decoder = pending.pop()
        types.add(decoder["type"])
        pending += decoder.get("decoders", [])
    return types


def _raw_bytes_reader(tokenizer: "Tokenizer") -> Callable[[str], bytes | None]:
    """Return a function that gives the bytes of a token that is spelt as bytes, and so may be part of a character."""
    types = _decoder_types(tokenizer)
    if "ByteFallback" in types:
        return lambda token: bytes.fromhex(match[1]) if (match := _BYTE_TOKEN.fullmatch(token)) else None
    if "ByteLevel" not in types:
        return lambda token: None
    alphabet = _byte_level_alphabet()
    characters = frozenset(alphabet)
    return lambda token: bytes(map(alphabet.__getitem__, token)) if characters.issuperset(token) else None


def token_texts(tokenizer: "Tokenizer") -> list[bytes]:
    """Return each token's UTF-8 in the middle of a text, by its id, as transformers' `StopStringCriteria` sees it.

    A special token has its spelling, and an id that the tokenizer lacks has no bytes.
    """
    decode = " ".join if tokenizer.decoder is None else tokenizer.decoder.decode
    prefix = tokenizer.encode(_PREFIX, add_special_tokens=False).tokens
    if _PREFIX not in decode(prefix):  # The vocabulary lacks these letters, but a decoder takes any spelling.
        prefix = [_PREFIX]
    raw_bytes = _raw_bytes_reader(tokenizer)
    vocabulary = tokenizer.get_vocab()
    texts = [b""] * (max(vocabulary.values(), default=-1) + 1)
    for token, index in vocabulary.items():
        texts[index] = raw_bytes(token) or decode([*prefix, token]).partition(_PREFIX)[2].encode()
    return texts
