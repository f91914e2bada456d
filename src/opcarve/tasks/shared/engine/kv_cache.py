"""The paged KV cache as the graph sees it: where each layer lies in a page, and how a step writes and reads it.

The engine owns the memory, and passes it to every call as inputs. There is a pool of pages for each kind of layer, and
for each sequence a table of its pages in that pool. native/lowering/paged_cache.py has the two operators.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from opcarve.native.lowering.paged_cache import PAGE_SLACK, PAGE_TOKENS, layer_of, write_kv_in_place

Pool = Literal["full", "window", "source"]
"""Layers that see all earlier tokens, those that see a window of them, and cross-attention to the encoder's output."""


@dataclass(frozen=True, kw_only=True)
class CachedLayer:
    """The place of one layer's keys and values in every page of its pool."""

    pool: Pool
    offset: int
    kv_heads: int
    key_size: int
    value_size: int


@dataclass
class PageLayout:
    """A page layout gives each layer its place, as the layers are met."""

    _ends: dict[Pool, int] = field(default_factory=dict)

    def add(self, pool: Pool, keys: Tensor, values: Tensor) -> CachedLayer:
        """Make room for a layer whose keys and values are like these, [batch, heads, tokens, size]."""
        _, kv_heads, _, key_size = keys.shape
        offset, value_size = self._ends.get(pool, 0), values.shape[-1]
        self._ends[pool] = offset + kv_heads * (key_size + value_size) * PAGE_TOKENS
        return CachedLayer(pool=pool, offset=offset, kv_heads=kv_heads, key_size=key_size, value_size=value_size)

    @property
    def page_elements(self) -> dict[Pool, int]:
        """The size of a page, for each pool that has any layer."""
        return {pool: end + PAGE_SLACK for pool, end in self._ends.items()}


def as_rows(heads: Tensor) -> Tensor:
    """Turn transformers' [batch, heads, tokens, size] into [rows, heads, size]."""
    return heads.transpose(1, 2).flatten(0, 1)


class PagedCache:
    """A paged cache is the pools during one call of an entry. In a graph, each write gives a new pool."""

    def __init__(self, inputs: Mapping[str, Tensor], sequences: Tensor, positions: Tensor, *, is_batched: bool) -> None:
        """Row r is written at `positions[r]` of the sequence `sequences[r]`.

        Keys are stored transposed if `is_batched`, for `cached_attention`. Otherwise `gather` reads them.
        """
        self._inputs = inputs
        self._sequences = sequences
        self._page_numbers, self._slots = positions // PAGE_TOKENS, positions % PAGE_TOKENS
        self._is_batched = is_batched
        self._written: dict[Pool, Tensor] = {}
        self._pages: dict[Pool, Tensor] = {}

    def pool(self, pool: Pool) -> Tensor:
        """Return a pool with all that has been written to it so far."""
        return self._written.get(pool, self._inputs[f"{pool}_pool"])

    def tables(self, pool: Pool) -> Tensor:
        return self._inputs[f"{pool}_tables"]

    def write(self, layer: CachedLayer, keys: Tensor, values: Tensor) -> None:
        """Store the keys and values of every row, each [rows, heads, size]."""
        if layer.pool not in self._pages:
            self._pages[layer.pool] = self.tables(layer.pool)[self._sequences, self._page_numbers]
        places = self._pages[layer.pool], self._slots, layer.offset
        pool = self.pool(layer.pool)
        if torch.compiler.is_exporting():
            self._written[layer.pool] = torch.ops.opcarve.write_kv(pool, keys, values, *places, self._is_batched)
        else:  # A pool holds every layer, so a copy for each would take time by the square of their number.
            write_kv_in_place(pool, keys, values, *places, self._is_batched)

    def gather(self, layer: CachedLayer, length: int) -> tuple[Tensor, Tensor]:
        """Return the first sequence's keys and values, each [1, heads, length, size], for a model's own attention."""
        positions = torch.arange(length)
        places = self.tables(layer.pool)[0, positions // PAGE_TOKENS], positions % PAGE_TOKENS
        sizes = layer.kv_heads, layer.key_size, layer.value_size
        keys, values = layer_of(self.pool(layer.pool), layer.offset, *sizes, transposed=False)
        return keys[places].transpose(0, 1)[None].float(), values[places].transpose(0, 1)[None].float()

    def commit(self) -> None:
        """Make the writes those of the caller's own pools. The compiler does them all in place."""
        for pool, written in self._written.items():
            self._inputs[f"{pool}_pool"].copy_(written)
