"""What a build honours of a model's generation config: defaults for a caller's options, and rules for its C."""

from dataclasses import dataclass
from typing import Any

from opcarve.errors import InputError
from opcarve.runtime.tasks.generate.options import NOT_SET, checked_option

_OPTION_DEFAULTS = {
    "max_new_tokens": NOT_SET,
    "min_new_tokens": NOT_SET,
    "no_repeat_ngram_size": 0,
    "top_k": 50,
    "repetition_penalty": 1.0,
    "temperature": 1.0,
    "top_p": 1.0,
    "min_p": 0.0,
    "do_sample": False,
}
_TOKEN_LISTS = {
    "end_tokens": "eos_token_id",
    "forced_first": "forced_bos_token_id",
    "forced_last": "forced_eos_token_id",
    "suppressed": "suppress_tokens",
    "suppressed_first": "begin_suppress_tokens",
}
"""The rules that are lists of tokens, each with its field in the generation config."""
HONOURED = {
    *_OPTION_DEFAULTS,
    *_TOKEN_LISTS.values(),
    *("bos_token_id", "pad_token_id", "decoder_start_token_id", "bad_words_ids", "min_length", "max_length"),
}
_UNLIMITED_LENGTH = 2**62


@dataclass(frozen=True, kw_only=True)
class GenerationSettings:
    """The honoured fields of a generation config."""

    defaults: dict[str, Any]
    """The values of the options that a caller may override."""
    rules: dict[str, Any]
    """The rest, by the names of `oc_generator`'s fields in choice.h."""


def _token_list(name: str, value: Any, vocabulary_size: int) -> list[int]:
    """Return a field as a list of token ids. One that the model lacks can never be generated, so it is left out."""
    if value is None:
        return []
    tokens = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(token, int) for token in tokens):
        raise InputError(f"{name} is {value!r:.40}; give token ids")
    return [int(token) for token in tokens if 0 <= token < vocabulary_size]


def _bad_words(stated: Any, end_tokens: list[int], vocabulary_size: int) -> list[list[int]]:
    """Return the bad words that could be generated. As in transformers, an end token alone is never one."""
    if not isinstance(stated, list):
        raise InputError(f"bad_words_ids is {stated!r:.40}; give lists of token ids")
    words = [word for word in stated if word and _token_list("bad_words_ids", word, vocabulary_size) == word]
    return [word for word in words if len(word) > 1 or word[0] not in end_tokens]


def _start_token(stated: dict[str, Any], vocabulary_size: int, has_encoder: bool) -> int:
    value = stated.get("decoder_start_token_id", stated.get("bos_token_id"))
    tokens = _token_list("decoder_start_token_id", value, vocabulary_size)
    if not has_encoder:
        return NOT_SET
    if len(tokens) != 1:
        raise InputError("decoder_start_token_id is not one of the model's tokens; give one")
    return tokens[0]


def _rules(stated: dict[str, Any], vocabulary_size: int, has_encoder: bool) -> dict[str, Any]:
    rules: dict[str, Any] = {
        rule: _token_list(name, stated.get(name), vocabulary_size) for rule, name in _TOKEN_LISTS.items()
    }
    rules["bad_words"] = _bad_words(stated.get("bad_words_ids", []), rules["end_tokens"], vocabulary_size)
    rules["start_token"] = _start_token(stated, vocabulary_size, has_encoder)
    for name, default in (("min_length", 0), ("max_length", _UNLIMITED_LENGTH)):
        length = stated.get(name, default)
        if not isinstance(length, int):
            raise InputError(f"{name} is {length!r:.40}; give a whole number")
        rules[name] = max(0, min(length, _UNLIMITED_LENGTH))
    return rules


def read_generation_settings(
    stated: dict[str, Any], vocabulary_size: int, has_encoder: bool, label: str
) -> GenerationSettings:
    """Check the stated fields of the generation config of the model `label`, and sort them into the two kinds."""
    try:
        options = {name: checked_option(name, stated[name]) for name in _OPTION_DEFAULTS if name in stated}
        rules = _rules(stated, vocabulary_size, has_encoder)
    except InputError as error:
        raise InputError(f"in the generation config of {label}, {error}") from None
    return GenerationSettings(defaults=_OPTION_DEFAULTS | options, rules=rules)
