"""Calling the `encode` and `decode` entries of a model with a KV cache. tasks/shared/decoder_entries.py makes them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import InputError
from ..arrays import Array
from ..network import Network


class Decoder:
    """A decoder feeds one sequence through a network's KV cache. Meanwhile nothing else may call the entries."""

    def __init__(self, network: Network, settings: Mapping[str, Any]) -> None:
        self._entries = network.entries
        self.context_length: int = settings["context"]
        self._max_chunk: int = settings["chunk"]
        """The most tokens that one call of `decode` takes."""
        self.source_length = 0
        self.position = 0
        """The number of tokens fed so far. Lower it to trim the KV cache; a recurrent state can go back only to 0."""

    def encode(self, source: Any) -> None:
        """Run the encoder, which fills the cross-attention KV cache, and start a new sequence."""
        hidden = self._entries["encode"].run({"source": source})["hidden"]
        self.source_length = hidden.shape[1]
        self.position = 0

    def feed(self, tokens: Sequence[int] | Array) -> Array:
        """Append one or more tokens to the sequence, and return the logits of the token after them."""
        if not 0 < len(tokens) <= self.context_length - self.position:
            raise InputError(
                f"{len(tokens)} tokens cannot follow {self.position} in a context window of {self.context_length}; "
                "give at least one, and no more than fit"
            )
        # The entry reads only the lengths of `upto` and `source`.
        source = np.zeros(self.source_length, bool)
        fed = 0
        while remaining := len(tokens) - fed:
            # A prefill goes in chunks of equal size, so that the last is not left with only a few tokens.
            count = remaining // math.ceil(remaining / self._max_chunk)
            chunk = np.asarray(tokens[fed : fed + count], np.int64)
            positions = np.zeros(self.position + 1, bool)
            logits = self._entries["decode"].run({"tokens": chunk, "upto": positions, "source": source})["logits"]
            fed += count
            self.position += count
        return logits
