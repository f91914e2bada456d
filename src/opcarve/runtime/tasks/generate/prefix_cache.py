"""Prefix caching: the start of a sequence that the KV cache already holds is not computed again."""

import math
from collections.abc import Mapping
from typing import Any

from ....errors import InputError
from ...arrays import Array
from ...network import Network
from ..decoder import Decoder

MIN_PREFILL_TOKENS = 8
"""Always recompute the last 8 prompt tokens, even when they are cached.

Kernels for fewer rows round differently, and a prompt that is given again should get the same reply.
"""


def _is_finite(logits: Array) -> bool:
    """Return whether no logit is NaN or +inf. A model may rule a token out with -inf."""
    return bool(logits.max() < math.inf)


class PrefixCachingDecoder(Decoder):
    """This decoder is given a whole sequence, and feeds only the part that the KV cache lacks."""

    def __init__(self, network: Network, settings: Mapping[str, Any]) -> None:
        super().__init__(network, settings)
        self._network = network
        self._is_trimmable: bool = settings["rewinds"]
        """Whether the cache can be cut back to any prefix. A recurrent state can only go on or start anew."""

    def logits_after(self, tokens: Array, source: Array | None, min_recomputed: int = 1) -> Array:
        """Return the logits of the token after `tokens`. `source` is the encoder's input, if there is an encoder."""
        logits = self._feed_uncached(tokens, source, min_recomputed)
        if not _is_finite(logits):
            # An overflow spoils its whole chunk of the KV cache, so this one may be left from another prompt.
            self._network.reset()
            logits = self._feed_uncached(tokens, source, min_recomputed)
        if not _is_finite(logits):
            raise InputError("the logits are not finite, as when a float16 KV cache overflows; build in float32")
        return logits

    def _feed_uncached(self, tokens: Array, source: Array | None, min_recomputed: int) -> Array:
        # The network is asked what it holds every time, so neither an interrupt nor another caller can mislead us.
        cached = self._entries["cached"].run({})
        length, self.source_length = cached["lengths"].tolist()
        if source is not None and source.tobytes() != cached["source"][: self.source_length].tobytes():
            self.encode(source[None])
        else:
            self.position = self._reusable_length(cached["tokens"][:length], tokens, min_recomputed)
        return self.feed(tokens[self.position :])

    def _reusable_length(self, cached: Array, tokens: Array, min_recomputed: int) -> int:
        """Return the length of the prefix of `tokens` that need not be computed again."""
        recomputed = min_recomputed if self._is_trimmable else 1
        length = max(min(len(cached), len(tokens) - recomputed), 0)
        if cached[:length].tobytes() != tokens[:length].tobytes():
            length = int((cached[:length] != tokens[:length]).argmax())
        return length if self._is_trimmable or length == len(cached) else 0
