"""The `encode` and `decode` entries of a model that generates, for a task that runs its own loop."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opcarve.errors import InputError
from opcarve.runtime.arrays import Array
from opcarve.runtime.network import Network


class Decoder:
    """One pass through a network's cache. While it is in use, nothing else may call the entries."""

    def __init__(self, network: Network, settings: Mapping[str, Any]) -> None:
        self._entries = network.entries
        self.context: int = settings["context"]
        self.chunk: int = settings["chunk"]
        self.source_length = 0
        self.position = 0
        """How many tokens have been fed. Set it lower to go back; a model with a recurrent state can go only to 0."""

    def encode(self, source: Any) -> None:
        hidden = self._entries["encode"].run({"source": source})["hidden"]
        self.source_length, self.position = hidden.shape[1], 0

    def feed(self, tokens: Sequence[int] | Array) -> Array:
        """The logits of what follows the last of one or more tokens."""
        if not 0 < len(tokens) <= self.context - self.position:
            raise InputError(
                f"{len(tokens)} tokens cannot follow {self.position} in a context of {self.context}; "
                "give at least one, and no more than fit"
            )
        fed, source = 0, np.zeros(self.source_length, bool)
        while rest := len(tokens) - fed:
            count = rest // math.ceil(rest / self.chunk)  # Of even size, so that none is left with a few tokens.
            chunk = np.asarray(tokens[fed : fed + count], np.int64)
            inputs = {"tokens": chunk, "upto": np.zeros(self.position + 1, bool), "source": source}
            logits = self._entries["decode"].run(inputs)["logits"]
            fed, self.position = fed + count, self.position + count
        return logits
