"""The options of a reply. Their types are checked here, and their ranges by the library."""

import secrets
import sys
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from ....errors import InputError

NOT_SET = -1
DEFAULTS: dict[str, Any] = {
    "max_new_tokens": NOT_SET,
    "min_new_tokens": NOT_SET,
    "no_repeat_ngram_size": 0,
    "top_k": 50,
    "repetition_penalty": 1.0,
    "temperature": 1.0,
    "top_p": 1.0,
    "min_p": 0.0,
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "early_stopping": 0,
    "length_penalty": 1.0,
    "forced_bos_token_id": NOT_SET,
    "eos_token_id": [],
    "sequence_bias": [],
    "stop_strings": [],
    "logit_bias": [],
    "logprobs": NOT_SET,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "prompt_lookup_num_tokens": 10,
}
"""Every option but the seed, with its value where neither the model's generation config nor the caller sets it."""
MAX_RETURNED_SEQUENCES = 256
_MAX_STOP_STRINGS = 1024
_FOR_ANY_LIBRARY = ("seed", "num_return_sequences", "prompt_lookup_num_tokens")
"""The build of an earlier release has no default for these, and can honour them all the same."""
_SAMPLING_FILTERS = ("top_k", "top_p", "min_p")
_SEED_COUNT = 2**64 - 1
"""To the library, the one remaining value means that no seed is set."""
_LARGEST_BIAS = 3e38
"""An infinite bias becomes this, which float32 and JSON can both hold."""
_NEVER = 2
"""The library's value for `early_stopping="never"`."""


class _Wanted(Exception):
    """A value is of the wrong kind. The text says what to give."""


def _is_bool(value: Any) -> bool:
    return isinstance(value, bool | np.bool_)


def _flag(value: Any) -> bool:
    if not _is_bool(value):
        raise _Wanted("True or False")
    return bool(value)


def _whole_number(value: Any, end: int = 2**63) -> int:
    if _is_bool(value) or not isinstance(value, Integral) or not 0 <= int(value) < end:
        raise _Wanted("a whole number from 0 to 2**63 - 1")
    return int(value)


def _number(value: Any, low: float, high: float, wanted: str) -> float:
    if _is_bool(value) or not isinstance(value, Real) or not low <= value <= high:  # type: ignore[operator]
        raise _Wanted(wanted)
    return float(value)


_factor = partial(_number, low=0, high=sys.float_info.max, wanted="a finite number that is not negative")
_probability = partial(_number, low=0, high=1, wanted="a finite number from 0 to 1")
_penalty = partial(_number, low=-sys.float_info.max, high=sys.float_info.max, wanted="a finite number")


def _token_ids(value: Any) -> list[int]:
    value = value.tolist() if hasattr(value, "tolist") else value
    try:
        return [_whole_number(token) for token in (value if isinstance(value, list | tuple) else [value])]
    except _Wanted:
        raise _Wanted("a token id, or a list of them") from None


def _biases(value: Any) -> list[tuple[list[int], float]]:
    """Read a dict or a list of pairs, from a token or a sequence of them to a bias. JSON makes a token's id a text.

    Of two pairs for the same tokens the later holds, as in transformers.
    """
    wanted = "token ids, or sequences of them, each with a number"
    biases = {}
    try:
        for tokens, bias in value.items() if isinstance(value, Mapping) else value:
            number = min(max(_number(bias, -np.inf, np.inf, wanted), -_LARGEST_BIAS), _LARGEST_BIAS)
            biases[tuple(_token_ids(int(tokens) if isinstance(tokens, str) else tokens))] = number
    except (_Wanted, TypeError, ValueError, OverflowError):
        raise _Wanted(wanted) from None
    return [(list(tokens), bias) for tokens, bias in biases.items()]


def _stop_strings(value: Any) -> list[str]:
    strings = list(value) if isinstance(value, list | tuple) else [value]
    for text in strings:
        if not isinstance(text, str) or not text or "\0" in text or text.encode(errors="replace").decode() != text:
            raise _Wanted("a text or a list of them, none empty or with a null character")
    if len(strings) > _MAX_STOP_STRINGS:
        raise _Wanted(f"at most {_MAX_STOP_STRINGS:,} texts")
    return strings


def _early_stopping(value: Any) -> int:
    if isinstance(value, str) and value == "never":
        return _NEVER
    if not _is_bool(value):
        raise _Wanted('True, False or "never"')
    return int(value)


def _logprobs(value: Any) -> int:
    """Read how many alternatives to list for each token. True asks for the chosen tokens' log-probabilities alone."""
    if _is_bool(value):
        return 0 if value else NOT_SET
    return _whole_number(value)


_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(DEFAULTS, _whole_number),
    **dict.fromkeys(("repetition_penalty", "temperature"), _factor),
    **dict.fromkeys(("top_p", "min_p"), _probability),
    **dict.fromkeys(("length_penalty", "presence_penalty", "frequency_penalty"), _penalty),
    **dict.fromkeys(("sequence_bias", "logit_bias"), _biases),
    "do_sample": _flag,
    "early_stopping": _early_stopping,
    "eos_token_id": _token_ids,
    "stop_strings": _stop_strings,
    "logprobs": _logprobs,
    "seed": partial(_whole_number, end=_SEED_COUNT),
}


def checked_option(name: str, value: Any) -> Any:
    """Return an option's value in the form that `DEFAULTS` has, or refuse it."""
    if name not in _READERS:
        raise InputError(f"generation has no option {name}; it has {', '.join(_READERS)}")
    try:
        return _READERS[name](value)
    except _Wanted as wanted:
        raise InputError(f"{name} is {value!r:.40}; give {wanted}") from None


def check_returned_sequences(options: Mapping[str, Any]) -> None:
    """Refuse more replies to one prompt than the search can find."""
    count, beams = options["num_return_sequences"], options["num_beams"]
    most = MAX_RETURNED_SEQUENCES if options["do_sample"] and beams == 1 else max(beams, 1)
    if not 1 <= count <= most:
        raise InputError(f"num_return_sequences is {count}; give 1 to {most}, or for more raise num_beams or sample")


def resolve_options(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a build's defaults, overridden by those of the caller's options that are not None.

    Whether to sample, and the seed, are decided here, so that a library from any release does the same.
    """
    overrides = {
        name: checked_option(name, value) for name, value in given.items() if value is not None or name not in _READERS
    }
    for name, value in overrides.items():
        if name not in (*defaults, *_FOR_ANY_LIBRARY) and (value != DEFAULTS[name] or name == "eos_token_id"):
            raise InputError(f"the build is of an earlier release, which lacks {name}; build it again")
    if "temperature" in overrides:
        overrides.setdefault("do_sample", True)
    options = {**DEFAULTS, "seed": secrets.randbits(63), **defaults, **overrides}
    if not options["do_sample"] and "do_sample" not in overrides:
        for name in _SAMPLING_FILTERS:
            if options[name] != defaults[name]:
                raise InputError(f"{name} applies only to sampling; give a temperature or do_sample=True as well")
    if not options["do_sample"] or options["temperature"] == 0:
        options |= {"do_sample": False, "temperature": 0.0}
    if "num_return_sequences" not in overrides and not options["do_sample"]:
        options["num_return_sequences"] = min(options["num_return_sequences"], max(options["num_beams"], 1))
    check_returned_sequences(options)
    return options


def with_next_seed(options: Mapping[str, Any], distance: int) -> dict[str, Any]:
    """Return the options of a further sample of the same prompt."""
    return {**options, "seed": (options["seed"] + distance) % _SEED_COUNT}
