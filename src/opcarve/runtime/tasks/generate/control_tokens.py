"""Keeping the control tokens that a user typed as text, as transformers' `sanitize_control_tokens=True` does.

Each one is wrapped in two private-use characters before the chat template sees it. In the rendered text, what is
wrapped is then tokenized without the added tokens, and only what the template wrote can open or close a turn.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from ....errors import InputError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_OPEN, _CLOSE = "\U000f0000", "\U000f0001"
_WITHOUT_MARKS = dict.fromkeys(map(ord, (_OPEN, _CLOSE)))


def control_tokens(tokenizer: "Tokenizer", template_text: str, stated: Iterable[str] | None) -> tuple[str, ...]:
    """Return the special tokens, and the added ones that the model lists or, without a list, that its template has."""

    def is_control(content: str) -> bool:
        if stated is not None:
            return content in stated
        return content in template_text and not content.isspace()

    added = tokenizer.get_added_tokens_decoder().values()
    return tuple(token.content for token in added if token.special or is_control(token.content))


@lru_cache(maxsize=8)
def _any_of(tokens: tuple[str, ...]) -> re.Pattern[str]:
    """Return a pattern that matches the longest of the tokens, and that never matches if there are none."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def mark_control_tokens(value: Any, tokens: tuple[str, ...]) -> Any:
    """Return plain data with each of `tokens` wrapped. Marks that it had already could forge a wrapping, so they go."""
    if isinstance(value, str):
        return _any_of(tokens).sub(rf"{_OPEN}\g<0>{_CLOSE}", value.translate(_WITHOUT_MARKS))
    if isinstance(value, dict):
        for key in value:
            if match := _any_of(tokens).search(str(key)):
                raise InputError(f"a key in the conversation has the control token {match[0]}; rename it")
        return {key: mark_control_tokens(item, tokens) for key, item in value.items()}
    return [mark_control_tokens(item, tokens) for item in value] if isinstance(value, list) else value


def _encode(tokenizer: "Tokenizer", text: str, as_text: bool) -> list[int]:
    """Tokenize without adding special tokens. With `as_text`, not even an added token is recognised."""
    if not as_text:
        return list(tokenizer.encode(text, add_special_tokens=False).ids)
    if tokenizer.normalizer is not None:
        text = tokenizer.normalizer.normalize_str(text)
    words = [(text, None)] if tokenizer.pre_tokenizer is None else tokenizer.pre_tokenizer.pre_tokenize_str(text)
    return [token.id for word, _ in words for token in tokenizer.model.tokenize(word)]


def _encode_within(tokenizer: "Tokenizer", text: str, as_text: bool) -> list[int]:
    """Tokenize a piece from the middle of a text.

    SentencePiece puts a space before the start of a text, so the piece is tokenized after a newline.
    """
    newline = _encode(tokenizer, "\n", as_text=False)
    after_newline = _encode(tokenizer, "\n" + text, as_text)
    if after_newline[: len(newline)] == newline:
        return after_newline[len(newline) :]
    return _encode(tokenizer, text, as_text)


def encode_marked(tokenizer: "Tokenizer", text: str, tokens: tuple[str, ...]) -> list[int]:
    """Tokenize a rendered conversation, treating the wrapped control tokens as plain text.

    A template may split a wrapping. A lone mark is dropped, and still keeps the texts beside it apart.
    """
    first, *rest = re.split(f"{_OPEN}({_any_of(tokens).pattern}){_CLOSE}|[{_OPEN}{_CLOSE}]", text)
    ids = _encode(tokenizer, first, as_text=False)
    typed_tokens, following_texts = rest[::2], rest[1::2]
    for typed, following in zip(typed_tokens, following_texts, strict=True):
        if typed:
            typed_ids = _encode_within(tokenizer, typed, as_text=True)
            if tokenizer.token_to_id(typed) in typed_ids:
                raise InputError(f"this tokenizer cannot spell {typed} as text; take it out of the conversation")
            ids += typed_ids
        if following:
            ids += _encode_within(tokenizer, following, as_text=False)
    return ids
