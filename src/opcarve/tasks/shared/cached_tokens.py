"""The record of which tokens the KV cache holds, by which a prompt's prefix is not computed again.

The record is part of the build's state. So it stays true through `reset`, a copy, saved state, and direct calls of the
entries.
"""

import torch
from torch import Tensor, nn


class CachedTokens(nn.Module):
    """This module keeps the record, and is the entry `cached() -> tokens, source, lengths` that reads it."""

    tokens: Tensor
    """The decoder's tokens."""
    source: Tensor
    """The encoder's tokens."""
    lengths: Tensor
    """How many of `tokens` are in the cache, and how many of `source`."""

    def __init__(self, capacity: int, *, is_trimmable: bool, source_capacity: int = 1) -> None:
        """A cache is trimmable if it can be cut back to any prefix. A recurrent state can only go on or start anew."""
        super().__init__()
        self.is_trimmable = is_trimmable
        for name, size in (("tokens", capacity), ("source", source_capacity), ("lengths", 2)):
            self.register_buffer(name, torch.zeros(size, dtype=torch.int64))

    def record_tokens(self, tokens: Tensor, position: int) -> None:
        """Record a call of `decode`. After a gap, or a step back that the cache cannot take, none of it is of use."""
        end = position + tokens.shape[0]
        start = torch.full((), position)
        is_valid = start <= self.lengths[0] if self.is_trimmable else (start == self.lengths[0]) | (start == 0)
        self.tokens[position:end] = tokens
        self.lengths[0] = is_valid * torch.full((), end)

    def record_source(self, tokens: Tensor) -> None:
        """Record a call of `encode`, after which the decoder has no tokens."""
        self.source[: tokens.shape[0]] = tokens
        self.lengths.copy_(torch.arange(2) * tokens.shape[0])

    def forward(self) -> dict[str, Tensor]:
        return {name: buffer.clone() for name, buffer in self.named_buffers()}
