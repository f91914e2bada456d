"""A model that generates, as entries. Nothing here knows of any one architecture.

    decode(tokens, upto[, source]) -> logits     what follows `tokens`, the first of which is at position len(upto) - 1
    encode(source) -> hidden                     of an encoder-decoder: leaves the source's keys and values in the state

`decode` reads only the lengths of `upto` and `source`. It takes `source`, as long as `hidden`, if that length varies.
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
from opcarve.tasks.shared.cached_tokens import Ledger
from opcarve.tasks.shared.kv_cache import Store

CHUNK = 256
"""The most tokens in one call. More would not multiply faster, and working memory grows with it."""
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


@dataclass(frozen=True, kw_only=True)
class Decoding:
    entries: dict[str, EagerModel]
    dynamic: dict[str, tuple[int, int]]
    settings: dict[str, Any]
    """For `runtime.tasks.decoder.Decoder`."""
    has_positions: bool
    """Whether any layer keeps keys and values by position, and not only a recurrent state."""

    def call(self, tokens: Sequence[int], position: int = 0, source_length: int = 0) -> dict[str, Tensor]:
        """The inputs of `decode`, as for `Recipe.entry_samples`."""
        inputs = {"tokens": torch.tensor(tokens), "upto": _span(position + 1)}
        return inputs | ({"source": _span(source_length)} if "decode.source:0" in self.dynamic else {})


def _span(length: int) -> Tensor:
    return torch.zeros(length, dtype=torch.bool)


@contextmanager
def _last_position_only(model: Any) -> Iterator[dict[str, int]]:
    """Gives the arguments that ask a model for that. Where it has none, its head is handed the last row alone."""
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        yield {"logits_to_keep": 1}
    elif isinstance(head := model.get_output_embeddings(), nn.Linear):
        with head.register_forward_pre_hook(lambda _, given: (given[0][..., -1:, :],)):
            yield {}
    else:
        yield {}


def _next_logits(model: Any, tokens: Tensor, cache: Any, hidden: Tensor | None = None) -> Tensor:
    parameters = inspect.signature(model.forward).parameters
    name = next((each for each in _CACHE_ARGUMENTS if each in parameters), None)
    if name is None:
        raise InputError(f"{type(model).__name__} does not take transformers' cache; build it without --task")
    inputs = {"input_ids": tokens[None]}
    if hidden is not None:
        inputs = {"decoder_input_ids": tokens[None], "encoder_outputs": BaseModelOutput(last_hidden_state=hidden)}
    with _last_position_only(model) as keep:
        logits: Tensor = model(**inputs, **{name: cache}, **keep, use_cache=True).logits
    return logits[0, -1]


def _probe(model: Any, cache: Any, hidden: Tensor | None = None) -> int:
    """Fill transformers' own cache with a few tokens. The result is the size of the vocabulary."""
    try:
        with quiet_transformers():
            vocabulary = len(_next_logits(model, torch.arange(3), cache, hidden))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{type(model).__name__} does not run with transformers' DynamicCache: {cause_of(error)}; "
            "build it without --task"
        ) from error
    return vocabulary


class _SourceStore(Store):
    """The keys and values of the encoder's output, which has up to `longest` rows of `width`."""

    def __init__(self, seen: DynamicCache, longest: int, width: int, dtype: torch.dtype) -> None:
        super().__init__(seen, longest + 1, dtype)  # A slice that is all of its tensor is traced as another operator.
        self.longest, self.width = longest, width


class _Decode(nn.Module):
    def __init__(self, model: Any, store: Store, ledger: Ledger | None, encoded: _SourceStore | None = None) -> None:
        super().__init__()
        self.model, self.store, self.ledger, self.encoded = model, store, ledger, encoded

    def forward(self, tokens: Tensor, upto: Tensor, source: Tensor | None = None) -> dict[str, Tensor]:
        position = upto.shape[0] - 1
        cache, hidden = self.store.cache(position), None
        if self.encoded:
            length = self.encoded.longest if source is None else source.shape[0]
            cache = EncoderDecoderCache(cache, self.encoded.cache(length))
            # The model is to read the source's keys and values from the cache. One that read these would show it.
            hidden = torch.full((), math.nan).expand(1, length, self.encoded.width)
        logits = _next_logits(self.model, tokens, cache, hidden)
        if self.ledger:
            self.ledger.note_tokens(tokens, position)
        return {"logits": logits}


class _Encode(nn.Module):
    def __init__(self, model: Any, store: Store, ledger: Ledger | None) -> None:
        super().__init__()
        self.model, self.store, self.ledger = model, store, ledger

    def forward(self, source: Tensor) -> dict[str, Tensor]:
        hidden = self.model.get_encoder()(source)[0]
        # Decoding any one token makes the model fill the cache. The compiler drops the rest of that work.
        cache = EncoderDecoderCache(DynamicCache(), self.store.cache(0))
        _next_logits(self.model, torch.zeros(1, dtype=torch.int64), cache, hidden)
        if self.ledger:
            self.ledger.note_source(source[0])
        return {"hidden": hidden}


def _cache_dtype(precision: str) -> torch.dtype:
    """Beside narrow weights, a long float32 cache would be most of what a step reads."""
    return torch.float32 if precision == "float32" else torch.float16


def _capacity(context: int) -> int:
    """Any length of `tokens` then fits after any `upto`, so the graph needs no condition on their sum."""
    return context + min(CHUNK, context)


def _decoding(decode: _Decode, context: int, vocabulary: int) -> Decoding:
    # A recurrent layer's loop over the tokens would be unrolled at one length, so it takes them one by one.
    chunk = 1 if decode.store.is_recurrent else min(CHUNK, context)
    tokens = torch.arange(1, 1 + min(chunk, context // 2, 5)) % vocabulary
    return Decoding(
        entries={"decode": EagerModel(decode.eval(), (), {"tokens": tokens, "upto": _span(min(3, context // 2))})},
        dynamic={"decode.upto:0": (1, context)} | ({"decode.tokens:0": (1, chunk)} if chunk > 1 else {}),
        settings={
            "context": context,
            "chunk": chunk,
            "vocabulary": vocabulary,
            "rewinds": not decode.store.is_recurrent,
        },
        has_positions=any(layer.attends for layer in decode.store.layers),
    )


def decoder_only(model: Any, *, context: int, precision: str, with_ledger: bool = False) -> Decoding:
    seen = DynamicCache(config=model.config)
    vocabulary = _probe(model, seen)
    store = Store(seen, _capacity(context), _cache_dtype(precision))
    if not list(store.buffers()):
        raise InputError(f"{type(model).__name__} keeps nothing in transformers' cache; build it without --task")
    ledger = Ledger(_capacity(context), rewinds=not store.is_recurrent) if with_ledger else None
    decoding = _decoding(_Decode(model, store, ledger), context, vocabulary)
    decoding.entries.update(ledger.entries() if ledger else {})
    return decoding


def encoder_decoder(
    model: Any,
    source: Tensor,
    *,
    context: int,
    precision: str,
    longest_source: int | None = None,
    with_ledger: bool = False,
) -> Decoding:
    """`source` is an example of the encoder's input. With `longest_source`, its second axis has any length up to it."""
    hidden = model.get_encoder()(source)[0]
    seen = EncoderDecoderCache(DynamicCache(), DynamicCache())
    vocabulary, dtype = _probe(model, seen, hidden), _cache_dtype(precision)
    longest = longest_source or hidden.shape[1]
    ledger = Ledger(_capacity(context), rewinds=True, source_capacity=longest + 1) if with_ledger else None
    encoded = _SourceStore(seen.cross_attention_cache, longest, hidden.shape[2], dtype)
    encode = _Encode(model, encoded, ledger)
    decode = _Decode(model, Store(seen.self_attention_cache, _capacity(context), dtype), ledger, encoded)
    decoding = _decoding(decode, context, vocabulary)

    entries = {"encode": EagerModel(encode.eval(), (), {"source": source})}
    dynamic = dict(decoding.dynamic)
    if longest_source:
        decoding.entries["decode"].kwargs["source"] = _span(hidden.shape[1])
        dynamic |= {"encode.source:1": (1, longest), "decode.source:0": (1, longest)}
    entries |= decoding.entries | (ledger.entries() if ledger else {})
    return replace(decoding, entries=entries, dynamic=dynamic)
