"""The logits after any tokens, of which the start that the cache holds is not computed again."""

import math
from collections.abc import Mapping
from typing import Any

from opcarve.errors import InputError
from opcarve.runtime.arrays import Array
from opcarve.runtime.network import Network
from opcarve.runtime.tasks.decoder import Decoder

FEWEST_TOKENS = 8
"""Of a prompt, so many are computed even if the cache holds them. Kernels for fewer rows round otherwise, and a prompt
that is given again should get the same reply."""


class CachedDecoder(Decoder):
    def __init__(self, network: Network, settings: Mapping[str, Any]) -> None:
        super().__init__(network, settings)
        self._network = network
        self._rewinds: bool = settings["rewinds"]

    def _reusable(self, held: Array, tokens: Array, fewest: int) -> int:
        length = max(min(len(held), len(tokens) - (fewest if self._rewinds else 1)), 0)
        if held[:length].tobytes() != tokens[:length].tobytes():
            length = int((held[:length] != tokens[:length]).argmax())
        return length if self._rewinds or length == len(held) else 0

    def logits_after(self, tokens: Array, source: Array | None, fewest: int = 1) -> Array:
        logits = self._feed_rest(tokens, source, fewest)
        if not logits.max() < math.inf:
            self._network.reset()  # An overflow spoils its whole chunk, so this one may be left from another prompt.
            logits = self._feed_rest(tokens, source, fewest)
        if not logits.max() < math.inf:
            raise InputError("the logits are not finite, as when a float16 KV cache overflows; build in float32")
        return logits

    def _feed_rest(self, tokens: Array, source: Array | None, fewest: int) -> Array:
        """The cache is asked each time, so neither an interrupt nor another user of the network does any harm."""
        held = self._entries["cached"].run({})
        length, self.source_length = held["lengths"].tolist()
        if source is not None and source.tobytes() != held["source"][: self.source_length].tobytes():
            self.encode(source[None])
        else:
            self.position = self._reusable(held["tokens"][:length], tokens, fewest)
        return self.feed(tokens[self.position :])
