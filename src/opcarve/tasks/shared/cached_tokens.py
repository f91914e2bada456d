"""Which tokens the cache holds, so that a prompt's start is not computed again.

The record is part of the state. So it stays true through `reset`, a copy, saved state, and direct calls of the entries.
"""

import torch
from torch import Tensor, nn

from opcarve.capture.eager.model import EagerModel


class Ledger(nn.Module):
    """As an entry, `cached() -> tokens, source, lengths`."""

    tokens: Tensor
    source: Tensor
    lengths: Tensor
    """Of the tokens, and of the source."""

    def __init__(self, capacity: int, *, rewinds: bool, source_capacity: int = 1) -> None:
        super().__init__()
        self.rewinds = rewinds
        for name, count in (("tokens", capacity), ("source", source_capacity), ("lengths", 2)):
            self.register_buffer(name, torch.zeros(count, dtype=torch.int64))

    def note_tokens(self, tokens: Tensor, position: int) -> None:
        """After a gap, or a step back that a recurrent state cannot take, nothing in the cache is of use."""
        end, at = position + tokens.shape[0], torch.full((), position)
        follows = at <= self.lengths[0] if self.rewinds else (at == self.lengths[0]) | (at == 0)
        self.tokens[position:end] = tokens
        self.lengths[0] = follows * torch.full((), end)

    def note_source(self, tokens: Tensor) -> None:
        self.source[: tokens.shape[0]] = tokens
        self.lengths.copy_(torch.arange(2) * tokens.shape[0])

    def forward(self) -> dict[str, Tensor]:
        return {name: buffer.clone() for name, buffer in self.named_buffers()}

    def entries(self) -> dict[str, EagerModel]:
        return {"cached": EagerModel(self.eval(), (), {})}
