"""The structs of the engine's C API, which tasks/shared/engine/c/generate.h.jinja declares and describes."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import POINTER, Structure, c_bool, c_char_p, c_double, c_float, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from ...arrays import Array, address

_END_OF_LIST = -1
LOGPROB = np.dtype([("token", np.int32), ("logprob", np.float32)])


def _fields(c_type: Any, *names: str) -> list[tuple[str, Any]]:
    return [(name, c_type) for name in names]


class Bias(Structure):
    """`NAME_bias`."""

    _fields_ = (("tokens", POINTER(c_int64)), ("length", c_size_t), ("bias", c_double))


class TokenTexts(Structure):
    """The text of every token, in which the engine finds stop strings."""

    _fields_ = (("count", c_size_t), *_fields(c_void_p, "tokens", "starts"), ("bytes", c_char_p))

    @classmethod
    def of(cls, texts: Sequence[bytes]) -> "TokenTexts":
        """Return the table of these texts, which are by token id."""
        arrays = np.arange(len(texts), dtype=np.int32), np.cumsum([0, *map(len, texts)], dtype=np.uint32)
        table = cls(len(texts), *map(address, arrays), b"".join(texts))
        table.arrays = arrays  # The struct has only their addresses.
        return table


_SCALAR_OPTIONS = (
    *_fields(c_int64, "max_new_tokens", "min_new_tokens", "no_repeat_ngram_size", "top_k"),
    *_fields(c_double, "repetition_penalty", "temperature", "top_p", "min_p"),
    ("seed", ctypes.c_uint64),
    *_fields(c_bool, "do_sample", "has_logits_hook"),
    *_fields(c_int64, "num_beams", "early_stopping", "forced_bos_token_id", "logprobs", "prompt_lookup_num_tokens"),
    *_fields(c_double, "length_penalty", "presence_penalty", "frequency_penalty"),
)
SCALAR_OPTION_NAMES = tuple(name for name, _ in _SCALAR_OPTIONS)


def _int64s(numbers: Sequence[int]) -> Any:
    return (c_int64 * len(numbers))(*numbers)


class Options(Structure):
    """`NAME_generate_options`. The libraries of earlier releases read its fields up to `do_sample`."""

    _fields_ = (
        *_SCALAR_OPTIONS,
        ("eos_token_id", POINTER(c_int64)),
        ("sequence_bias", POINTER(Bias)),
        ("sequence_bias_count", c_size_t),
        ("stop_strings", POINTER(c_char_p)),
        ("token_texts", POINTER(TokenTexts)),
    )

    @classmethod
    def of(cls, options: Mapping[str, Any], token_texts: TokenTexts | None, has_hook: bool = False) -> "Options":
        """Return the struct of resolved options. It keeps alive all that it points to."""
        biases = [*options["sequence_bias"], *options["logit_bias"]]
        stop_strings = [text.encode() for text in options["stop_strings"]]
        return cls(
            **{name: options[name] for name in SCALAR_OPTION_NAMES if name in options},
            has_logits_hook=has_hook,
            eos_token_id=_int64s([*options["eos_token_id"], _END_OF_LIST]),
            sequence_bias=(Bias * len(biases))(*(Bias(_int64s(tokens), len(tokens), bias) for tokens, bias in biases)),
            sequence_bias_count=len(biases),
            stop_strings=(c_char_p * (len(stop_strings) + 1))(*stop_strings),
            token_texts=ctypes.pointer(token_texts) if token_texts else None,
        )


class Prompt(Structure):
    """`NAME_prompt`."""

    _fields_ = (
        ("tokens", c_void_p),
        ("length", c_size_t),
        ("continuation", c_void_p),
        ("continuation_length", c_size_t),
        ("features", c_void_p),
    )

    @classmethod
    def of(cls, tokens: Array, continuation: Array, features: Array | None) -> "Prompt":
        """Return the struct of these contiguous arrays, which the caller must keep alive."""
        features_address = None if features is None else address(features)
        return cls(address(tokens), len(tokens), address(continuation), len(continuation), features_address)


class ReplyView(Structure):
    """`NAME_reply`."""

    _fields_ = (
        ("tokens", POINTER(c_int64)),
        ("length", c_size_t),
        ("logprobs", c_void_p),
        ("logits", c_void_p),
        *_fields(c_size_t, "beams", "cached_tokens"),
        ("ending", ctypes.c_int),
        ("score", c_float),
    )


class Limits(Structure):
    """`NAME_limits`."""

    _fields_ = tuple(_fields(c_size_t, "max_sequences", "max_step_rows", "cache_bytes"))
