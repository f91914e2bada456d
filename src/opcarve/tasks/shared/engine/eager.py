"""Calls of the entries in PyTorch, with caches like the engine's, for trials, examples and samples."""

import math
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from opcarve.native.lowering.paged_cache import PAGE_TOKENS
from opcarve.tasks.shared.engine.step import Decode

MAX_ROWS = 256
"""The most rows in a step. More would not multiply faster, and working memory grows with them."""
MIN_PAGES = 2
"""A pool has at least this many pages, since capture treats a size of 1 apart."""


class Row(NamedTuple):
    """One token of a step."""

    sequence: int
    position: int
    token: int


class CacheSizes(NamedTuple):
    """The sizes that a build's page tables and pools are made for."""

    context_length: int
    max_source_positions: int
    """The most rows of the encoder's output."""
    dtype: torch.dtype

    def table_length(self, pool: str) -> int:
        """Return the pages in a table. Any step then fits at any position, so the graph needs no condition."""
        tokens = self.max_source_positions + 1 if pool == "source" else self.context_length + MAX_ROWS
        return math.ceil(tokens / PAGE_TOKENS)


def _of_length(length: int) -> Tensor:
    """Return an input of which only the length is read."""
    return torch.zeros(length, dtype=torch.bool)


class EagerSequences:
    """Some sequences with pools of their own, which the calls that are made from them change in place."""

    def __init__(
        self,
        decode: Decode,
        sizes: CacheSizes,
        lengths: Sequence[int],
        source_lengths: Sequence[int] = (),
        *,
        seeded_pages: int = 0,
    ) -> None:
        """Make room for sequences of these lengths. With `seeded_pages`, they share so many pages of random numbers."""
        self._decode = decode
        self._lengths = lengths
        self._source_lengths = source_lengths
        self._caches: dict[str, Tensor] = {}
        generator = torch.Generator().manual_seed(0)

        def new_pool(pages: int, elements: int, dtype: torch.dtype) -> Tensor:
            if seeded_pages:
                return (torch.rand(seeded_pages, elements, generator=generator) - 0.5).to(dtype)
            return torch.zeros(max(pages, MIN_PAGES), elements, dtype=dtype)

        for pool, elements in decode.layout.page_elements.items():
            tables = torch.zeros(MAX_ROWS, sizes.table_length(pool), dtype=torch.int32)
            pages = count()
            for sequence, length in enumerate(source_lengths if pool == "source" else lengths):
                for number in range(math.ceil(length / PAGE_TOKENS)):
                    tables[sequence, number] = next(pages) % seeded_pages if seeded_pages else next(pages)
            self._caches |= {f"{pool}_pool": new_pool(next(pages), elements, sizes.dtype), f"{pool}_tables": tables}
        if decode.states.slot_floats:
            # Slots are large, so examples have few. Verification varies zeros more quickly than other numbers.
            slots = MIN_PAGES if seeded_pages else max(len(lengths), MIN_PAGES)
            self._caches["state_pool"] = torch.zeros(slots, decode.states.slot_floats)

    def encode_inputs(self, sequence: int, source: Tensor) -> dict[str, Tensor]:
        """Return the inputs of the call of `encode` that gives a sequence its source."""
        table = self._caches["source_tables"][sequence : sequence + 1]
        return {"source": source, "source_pool": self._caches["source_pool"], "source_tables": table}

    def decode_inputs(self, rows: Sequence[Row], wanted: Sequence[int]) -> dict[str, Tensor]:
        """Return the inputs of a call of `decode`. Unless it is batched, the rows must be of the first sequence."""
        decode = self._decode
        sequences, positions, tokens = map(torch.tensor, zip(*rows, strict=True))
        inputs = {"tokens": tokens, "positions": positions, "sequences": sequences, "wanted": torch.tensor(wanted)}
        inputs |= self._caches
        if decode.states.slot_floats:
            inputs["state_slots"] = sequences % len(self._caches["state_pool"])
        if decode.longrope:
            inputs["starts_long"] = torch.tensor(self._lengths)[sequences] > decode.longrope.switch
        if decode.takes_lengths:
            inputs["upto"] = _of_length(max(int(positions.max()) + 2 - len(rows), 1))
        if decode.source_layers:
            source_lengths = torch.tensor(self._source_lengths)[sequences]
            inputs |= {"sources": sequences.clone(), "source_lasts": source_lengths - 1}
            if decode.takes_lengths:
                inputs["source_upto"] = _of_length(int(source_lengths.max()))
        return inputs
