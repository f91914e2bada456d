"""What a build honours of a model's generation config: defaults for a caller's options, and rules for its C."""

from dataclasses import dataclass
from typing import Any

from opcarve.errors import InputError
from opcarve.runtime.tasks.engine.options import DEFAULTS, NOT_SET, check_returned_sequences, checked_option
from opcarve.tasks.shared.engine.c_api import UNLIMITED_LENGTH, Rules

_OPTIONS = (
    *("max_new_tokens", "min_new_tokens", "no_repeat_ngram_size", "repetition_penalty", "sequence_bias"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "stop_strings"),
    *("num_beams", "num_return_sequences", "early_stopping", "length_penalty"),
)
"""The fields that are the defaults of a caller's options as they stand."""
_TOKEN_LISTS = {
    "forced_last": "forced_eos_token_id",
    "suppressed": "suppress_tokens",
    "suppressed_first": "begin_suppress_tokens",
}
"""The rules that are lists of tokens, each with its field in the generation config."""
HONOURED = {
    *_OPTIONS,
    *_TOKEN_LISTS.values(),
    *("eos_token_id", "forced_bos_token_id", "bos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("bad_words_ids", "min_length", "max_length", "renormalize_logits"),
}


@dataclass(frozen=True, kw_only=True)
class GenerationSettings:
    """The honoured fields of a generation config."""

    defaults: dict[str, Any]
    """The values of the options that a caller may override."""
    rules: Rules


def _token_list(name: str, value: Any, vocabulary_size: int) -> list[int]:
    """Return a field as a list of token ids. One that the model lacks can never be generated, so it is left out."""
    if value is None:
        return []
    tokens = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(token, int) for token in tokens):
        raise InputError(f"{name} is {value!r:.40}; give token ids")
    return [int(token) for token in tokens if 0 <= token < vocabulary_size]


def _bad_words(stated: Any, vocabulary_size: int) -> list[list[int]]:
    """Return the bad words that could be generated."""
    if not isinstance(stated, list):
        raise InputError(f"bad_words_ids is {stated!r:.40}; give lists of token ids")
    return [word for word in stated if word and _token_list("bad_words_ids", word, vocabulary_size) == word]


def _start_token(stated: dict[str, Any], vocabulary_size: int, has_encoder: bool) -> int:
    value = stated.get("decoder_start_token_id", stated.get("bos_token_id"))
    tokens = _token_list("decoder_start_token_id", value, vocabulary_size)
    if not has_encoder:
        return NOT_SET
    if len(tokens) != 1:
        raise InputError("decoder_start_token_id is not one of the model's tokens; give one")
    return tokens[0]


def _length(stated: dict[str, Any], name: str, default: int) -> int:
    length = stated.get(name, default)
    if not isinstance(length, int):
        raise InputError(f"{name} is {length!r:.40}; give a whole number")
    return max(0, min(length, UNLIMITED_LENGTH))


def _rules(stated: dict[str, Any], vocabulary_size: int, has_encoder: bool) -> Rules:
    lists = {rule: _token_list(name, stated.get(name), vocabulary_size) for rule, name in _TOKEN_LISTS.items()}
    return Rules(
        start_token=_start_token(stated, vocabulary_size, has_encoder),
        min_length=_length(stated, "min_length", 0),
        max_length=_length(stated, "max_length", UNLIMITED_LENGTH),
        renormalizes=stated.get("renormalize_logits") is True,
        bad_words=_bad_words(stated.get("bad_words_ids", []), vocabulary_size),
        **lists,
    )


def _defaults(stated: dict[str, Any], vocabulary_size: int) -> dict[str, Any]:
    defaults = DEFAULTS | {name: checked_option(name, stated[name]) for name in _OPTIONS if name in stated}
    defaults["eos_token_id"] = _token_list("eos_token_id", stated.get("eos_token_id"), vocabulary_size)
    forced = _token_list("forced_bos_token_id", stated.get("forced_bos_token_id"), vocabulary_size)
    defaults["forced_bos_token_id"] = forced[0] if forced else NOT_SET
    check_returned_sequences(defaults)
    return defaults


def read_generation_settings(
    stated: dict[str, Any], vocabulary_size: int, has_encoder: bool, label: str
) -> GenerationSettings:
    """Check the stated fields of the generation config of the model `label`, and sort them into the two kinds."""
    try:
        defaults, rules = _defaults(stated, vocabulary_size), _rules(stated, vocabulary_size, has_encoder)
    except InputError as error:
        raise InputError(f"in the generation config of {label}, {error}") from None
    return GenerationSettings(defaults=defaults, rules=rules)
