"""What a build honours of a model's generation config, as options for a caller and rules for its C."""

from dataclasses import dataclass
from typing import Any

from opcarve.errors import InputError
from opcarve.runtime.tasks.generate.options import NOT_SET, checked_option

_DEFAULTS = {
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
HONOURED = {
    *_DEFAULTS,
    *_TOKEN_LISTS.values(),
    *("bos_token_id", "pad_token_id", "decoder_start_token_id", "bad_words_ids", "min_length", "max_length"),
}


@dataclass(frozen=True, kw_only=True)
class Generation:
    defaults: dict[str, Any]
    """Of the options that a caller may set."""
    rules: dict[str, Any]
    """The rest, by the names in csrc/choice.h."""


def _tokens(name: str, value: Any, vocabulary: int) -> list[int]:
    """A token that the model does not have can never be written, so it is left out."""
    tokens = [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(token, int) for token in tokens):
        raise InputError(f"{name} is {value!r:.40}; give token ids")
    return [int(token) for token in tokens if 0 <= token < vocabulary]


def _rules(stated: dict[str, Any], vocabulary: int, has_encoder: bool) -> dict[str, Any]:
    rules: dict[str, Any] = {rule: _tokens(name, stated.get(name), vocabulary) for rule, name in _TOKEN_LISTS.items()}
    if not isinstance(bad_words := stated.get("bad_words_ids", []), list):
        raise InputError(f"bad_words_ids is {bad_words!r:.40}; give lists of token ids")
    words = [word for word in bad_words if word and _tokens("bad_words_ids", word, vocabulary) == word]
    rules["bad_words"] = [word for word in words if len(word) > 1 or word[0] not in rules["end_tokens"]]
    start = _tokens(
        "decoder_start_token_id", stated.get("decoder_start_token_id", stated.get("bos_token_id")), vocabulary
    )
    if has_encoder and len(start) != 1:
        raise InputError("decoder_start_token_id is not one of the model's tokens; give one")
    rules["start_token"] = start[0] if has_encoder else NOT_SET
    for name, unset in (("min_length", 0), ("max_length", 2**62)):
        if not isinstance(length := stated.get(name, unset), int):
            raise InputError(f"{name} is {length!r:.40}; give a whole number")
        rules[name] = max(0, min(length, 2**62))
    return rules


def read_generation(stated: dict[str, Any], vocabulary: int, has_encoder: bool, label: str) -> Generation:
    try:
        defaults = _DEFAULTS | {name: checked_option(name, stated[name]) for name in _DEFAULTS if name in stated}
        rules = _rules(stated, vocabulary, has_encoder)
    except InputError as error:
        raise InputError(f"in the generation config of {label}, {error}") from None
    return Generation(defaults=defaults, rules=rules)
