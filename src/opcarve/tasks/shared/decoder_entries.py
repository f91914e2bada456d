"""A model that generates tokens, as entries over a KV cache. Nothing here knows of any one architecture.

    decode(tokens, upto[, source]) -> logits   feeds `tokens` from position len(upto) - 1 on; gives the next logits
    encode(source) -> hidden                   runs an encoder, and fills the cross-attention KV cache
    cached() -> tokens, source, lengths        says which tokens the caches hold; see cached_tokens.py

`decode` serves both for prefill, with a chunk of the prompt, and for decoding, with one token. It reads only the
lengths of `upto` and `source`, which is how a position becomes a size that capture can follow. `upto` has one element
for each position up to that of the first token. `source` is as long as `hidden`, and is taken only if that varies.
"""

import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from opcarve.capture.eager.model import EagerModel
from opcarve.capture.sources.huggingface import quiet_transformers
from opcarve.errors import InputError, cause_of
from opcarve.tasks.shared.cached_tokens import CachedTokens
from opcarve.tasks.shared.kv_cache import KVCache

MAX_CHUNK = 256
"""The most tokens in one call of a prefill. More would not multiply faster, and working memory grows with them."""
_CACHE_PARAMETERS = ("cache", "past_key_values", "cache_params")
"""The names under which transformers' models take their cache."""
_EXAMPLE_TOKENS = 5
_EXAMPLE_POSITIONS = 3


@dataclass(frozen=True, kw_only=True)
class DecoderEntries:
    """The entries of a model that generates, and what their callers must know."""

    entries: dict[str, EagerModel]
    dynamic: dict[str, tuple[int, int]]
    context_length: int
    max_chunk: int
    """The most tokens that one call of `decode` takes."""
    vocabulary_size: int
    is_trimmable: bool
    """Whether the cache can be cut back to any prefix, which a recurrent state cannot."""
    has_attention: bool
    """Whether any layer keeps keys and values by position, and not only a recurrent state."""

    @property
    def settings(self) -> dict[str, Any]:
        """What the runtime's `Decoder` reads from task.json."""
        return {
            "context": self.context_length,
            "chunk": self.max_chunk,
            "vocabulary": self.vocabulary_size,
            "rewinds": self.is_trimmable,
        }

    def decode_inputs(self, tokens: Sequence[int], position: int = 0, source_length: int = 0) -> dict[str, Tensor]:
        """Return the inputs of a call of `decode` that feeds `tokens` from `position` on."""
        inputs = {"tokens": torch.tensor(tokens), "upto": _of_length(position + 1)}
        if "decode.source:0" in self.dynamic:
            inputs["source"] = _of_length(source_length)
        return inputs


def _of_length(length: int) -> Tensor:
    """Return an input of which only the length is read."""
    return torch.zeros(length, dtype=torch.bool)


@contextmanager
def _last_position_only(model: Any) -> Iterator[dict[str, int]]:
    """Make the model compute logits for its last position alone, and yield the arguments that it needs for that.

    Where a model has no such argument, its head is handed only the last row.
    """
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        yield {"logits_to_keep": 1}
    elif isinstance(head := model.get_output_embeddings(), nn.Linear):
        with head.register_forward_pre_hook(lambda _, inputs: (inputs[0][..., -1:, :],)):
            yield {}
    else:
        yield {}


def _next_logits(model: Any, tokens: Tensor, cache: Any, hidden: Tensor | None = None) -> Tensor:
    """Feed tokens through the model and its cache. `hidden` is the encoder's output, if it has an encoder."""
    parameters = inspect.signature(model.forward).parameters
    cache_parameter = next((name for name in _CACHE_PARAMETERS if name in parameters), None)
    if cache_parameter is None:
        raise InputError(f"{type(model).__name__} does not take transformers' cache; build it without --task")
    inputs = {"input_ids": tokens[None]}
    if hidden is not None:
        inputs = {"decoder_input_ids": tokens[None], "encoder_outputs": BaseModelOutput(last_hidden_state=hidden)}
    with _last_position_only(model) as arguments:
        logits: Tensor = model(**inputs, **{cache_parameter: cache}, **arguments, use_cache=True).logits
    return logits[0, -1]


def _probe(model: Any, cache: Any, hidden: Tensor | None = None) -> int:
    """Fill transformers' own cache with a few tokens, and return the size of the vocabulary."""
    try:
        with quiet_transformers():
            return len(_next_logits(model, torch.arange(3), cache, hidden))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{type(model).__name__} does not run with transformers' DynamicCache: {cause_of(error)}; "
            "build it without --task"
        ) from error


class _CrossAttentionCache(KVCache):
    """The keys and values of the encoder's output, which has up to `max_length` rows of `width`."""

    def __init__(self, probed: DynamicCache, max_length: int, width: int, dtype: torch.dtype) -> None:
        # There is one row to spare, because a slice that is all of its tensor is traced as another operator.
        super().__init__(probed, max_length + 1, dtype)
        self.max_length = max_length
        self.width = width


class _Decode(nn.Module):
    """The entry `decode`."""

    def __init__(
        self,
        model: Any,
        kv_cache: KVCache,
        cached_tokens: CachedTokens | None,
        cross_cache: _CrossAttentionCache | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.kv_cache = kv_cache
        self.cached_tokens = cached_tokens
        self.cross_cache = cross_cache

    def forward(self, tokens: Tensor, upto: Tensor, source: Tensor | None = None) -> dict[str, Tensor]:
        position = upto.shape[0] - 1
        cache = self.kv_cache.as_dynamic_cache(position)
        hidden = None
        if self.cross_cache:
            source_length = self.cross_cache.max_length if source is None else source.shape[0]
            cache = EncoderDecoderCache(cache, self.cross_cache.as_dynamic_cache(source_length))
            # The model is to read the source's keys and values from the cache. One that read these would show it.
            hidden = torch.full((), math.nan).expand(1, source_length, self.cross_cache.width)
        logits = _next_logits(self.model, tokens, cache, hidden)
        if self.cached_tokens:
            self.cached_tokens.record_tokens(tokens, position)
        return {"logits": logits}


class _Encode(nn.Module):
    """The entry `encode`."""

    def __init__(self, model: Any, cross_cache: KVCache, cached_tokens: CachedTokens | None) -> None:
        super().__init__()
        self.model = model
        self.cross_cache = cross_cache
        self.cached_tokens = cached_tokens

    def forward(self, source: Tensor) -> dict[str, Tensor]:
        hidden = self.model.get_encoder()(source)[0]
        # Decoding any one token makes the model fill the cache. The compiler drops the rest of that work.
        cache = EncoderDecoderCache(DynamicCache(), self.cross_cache.as_dynamic_cache(0))
        _next_logits(self.model, torch.zeros(1, dtype=torch.int64), cache, hidden)
        if self.cached_tokens:
            self.cached_tokens.record_source(source[0])
        return {"hidden": hidden}


def _cache_dtype(precision: str) -> torch.dtype:
    """Return the KV cache's dtype. Beside quantised weights, a long float32 one would be most of what a step reads."""
    return torch.float32 if precision == "float32" else torch.float16


def _capacity(context_length: int) -> int:
    """Return the positions to make room for. Any chunk then fits at any position, so the graph needs no condition."""
    return context_length + min(MAX_CHUNK, context_length)


def _decoder_entries(decode: _Decode, context_length: int, vocabulary_size: int) -> DecoderEntries:
    """Return the entry `decode` with its example inputs, and `cached` if it keeps that record."""
    is_recurrent = decode.kv_cache.is_recurrent
    # A recurrent layer's loop over the tokens would be unrolled at one length, so it takes them one by one.
    max_chunk = 1 if is_recurrent else min(MAX_CHUNK, context_length)
    token_count = min(max_chunk, context_length // 2, _EXAMPLE_TOKENS)
    examples = {
        "tokens": torch.arange(1, 1 + token_count) % vocabulary_size,
        "upto": _of_length(min(_EXAMPLE_POSITIONS, context_length // 2)),
    }
    entries = {"decode": EagerModel(decode.eval(), (), examples)}
    if decode.cached_tokens:
        entries["cached"] = EagerModel(decode.cached_tokens, (), {})
    dynamic = {"decode.upto:0": (1, context_length)}
    if max_chunk > 1:
        dynamic["decode.tokens:0"] = (1, max_chunk)
    return DecoderEntries(
        entries=entries,
        dynamic=dynamic,
        context_length=context_length,
        max_chunk=max_chunk,
        vocabulary_size=vocabulary_size,
        is_trimmable=not is_recurrent,
        has_attention=decode.kv_cache.has_attention,
    )


def decoder_only(model: Any, *, context_length: int, precision: str) -> DecoderEntries:
    """Return the entries `decode` and `cached` of a model that has no encoder."""
    probed = DynamicCache(config=model.config)
    vocabulary_size = _probe(model, probed)
    capacity = _capacity(context_length)
    kv_cache = KVCache(probed, capacity, _cache_dtype(precision))
    if not list(kv_cache.buffers()):
        raise InputError(f"{type(model).__name__} keeps nothing in transformers' cache; build it without --task")
    cached_tokens = CachedTokens(capacity, is_trimmable=not kv_cache.is_recurrent)
    return _decoder_entries(_Decode(model, kv_cache, cached_tokens), context_length, vocabulary_size)


def encoder_decoder(
    model: Any, source: Tensor, *, context_length: int, precision: str, max_source_tokens: int | None = None
) -> DecoderEntries:
    """Return the entries `encode` and `decode`, given an example of the encoder's input.

    With `max_source_tokens`, that input is token ids of any length up to it, and there is also the entry `cached`.
    Without, it always has the example's shape.
    """
    hidden = model.get_encoder()(source)[0]
    _, source_length, width = hidden.shape
    probed = EncoderDecoderCache(DynamicCache(), DynamicCache())
    vocabulary_size = _probe(model, probed, hidden)
    capacity = _capacity(context_length)
    dtype = _cache_dtype(precision)
    cached_tokens = None
    if max_source_tokens:
        cached_tokens = CachedTokens(capacity, is_trimmable=True, source_capacity=max_source_tokens + 1)
    cross_cache = _CrossAttentionCache(probed.cross_attention_cache, max_source_tokens or source_length, width, dtype)
    decode = _Decode(model, KVCache(probed.self_attention_cache, capacity, dtype), cached_tokens, cross_cache)
    decoder = _decoder_entries(decode, context_length, vocabulary_size)

    encode = EagerModel(_Encode(model, cross_cache, cached_tokens).eval(), (), {"source": source})
    dynamic = dict(decoder.dynamic)
    if max_source_tokens:
        decoder.entries["decode"].kwargs["source"] = _of_length(source_length)
        dynamic |= {"encode.source:1": (1, max_source_tokens), "decode.source:0": (1, max_source_tokens)}
    return replace(decoder, entries={"encode": encode, **decoder.entries}, dynamic=dynamic)
