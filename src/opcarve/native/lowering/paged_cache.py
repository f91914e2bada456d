"""The operators of a paged KV cache, chiefly `write_kv` and `cached_attention`, and their lowerings.

A *pool* is [pages, elements], and a page holds `PAGE_TOKENS` tokens of several layers. A layer's part begins at its
`offset`. There each KV head has its keys, and then its values as [tokens, value size]. For `cached_attention` the keys
are transposed, [key size, tokens], so that a vector holds one element of many keys.
"""

import math
from typing import Any

import torch
from torch import Tensor

from opcarve.native import headers
from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import (
    Unsupported,
    compute,
    current_program,
    origin,
    pinned_copy,
    result_of,
    shared,
    update,
)
from opcarve.native.ir.index import Index, within
from opcarve.native.ir.lookups import lookup, trusted
from opcarve.native.ir.steps import CachedAttention
from opcarve.native.ir.values import Value, apply, count, where
from opcarve.native.lowering.registry import lowers, own_operator

PAGE_TOKENS = headers.constants("cached_attention.h")["OC_PAGE_TOKENS"]
PAGE_SLACK = 64
"""The elements that a page must have after its last layer, since the kernel reads values a whole tile at a time."""


def layer_of(
    pool: Tensor, offset: int, kv_heads: int, key_size: int, value_size: int, transposed: bool
) -> tuple[Tensor, Tensor]:
    """Return views of one layer's keys and values, each [pages, tokens, heads, size]."""
    head_elements = (key_size + value_size) * PAGE_TOKENS
    heads = pool[:, offset : offset + kv_heads * head_elements].unflatten(1, (kv_heads, head_elements))
    keys, values = heads[..., : key_size * PAGE_TOKENS], heads[..., key_size * PAGE_TOKENS :]
    keys = keys.unflatten(2, (key_size, PAGE_TOKENS)).mT if transposed else keys.unflatten(2, (PAGE_TOKENS, key_size))
    return keys.transpose(1, 2), values.unflatten(2, (PAGE_TOKENS, value_size)).transpose(1, 2)


def _require_within(indices: Tensor, size: int, name: str) -> None:
    if not ((indices >= 0) & (indices < size)).all():
        raise IndexError(f"{name} is out of range for a size of {size}")


def write_kv_in_place(
    pool: Tensor, key: Tensor, value: Tensor, pages: Tensor, slots: Tensor, offset: int, transposed: bool
) -> None:
    """Put each row's key and value, [rows, heads, size], in a slot of a page. A later row prevails."""
    _require_within(pages, len(pool), "a page")
    _require_within(slots, PAGE_TOKENS, "a slot")
    places = pages.long() * PAGE_TOKENS + slots
    is_kept = ~(places[:, None] == places).triu(1).any(1)
    for part, rows in enumerate((key, value)):
        layer = layer_of(pool, offset, key.shape[1], key.shape[2], value.shape[2], transposed)
        layer[part][pages[is_kept], slots[is_kept]] = rows[is_kept].to(pool.dtype)


@own_operator("write_kv", like=lambda pool, *_: torch.empty_like(pool))
def _write_kv(
    pool: Tensor, key: Tensor, value: Tensor, pages: Tensor, slots: Tensor, offset: int, transposed: bool
) -> Tensor:
    """Return a copy of the pool, written as `write_kv_in_place` does."""
    written = pool.clone()
    write_kv_in_place(written, key, value, pages, slots, offset, transposed)
    return written


def _stored_offset(offset: int, elements: Index, pool: Buffer) -> Buffer:
    """Return a layer's offset as a number in the weights file. As a constant it would give every layer its own C."""
    if pool.dtype not in (torch.float16, torch.float32) or not within(
        offset, pool.shape[1] - elements - PAGE_SLACK + 1
    ):
        raise Unsupported("the layer does not fit in a page of float16 or float32")
    return Buffer((1,), torch.int64, "weight", data=lambda: torch.tensor([offset]))


def _checked(indices: Buffer, size: Index) -> Buffer:
    """Return indices that have been checked against a size, once for all the layers that use them."""

    def element(row: Index) -> Value:
        return count(lookup(indices[row], size, False, origin()))

    return shared(("checked", indices, size), lambda: compute(indices.shape, element, pinned=True))


@lowers(torch.ops.opcarve.write_kv.default)
def write_kv(
    pool: Buffer, key: Buffer, value: Buffer, pages: Buffer, slots: Buffer, offset: int, transposed: bool
) -> Buffer:
    rows, heads, key_size = key.shape
    value_size = value.shape[2]
    head_elements = (key_size + value_size) * PAGE_TOKENS
    start = trusted(_stored_offset(offset, heads * head_elements, pool)[0], pool.shape[1])
    pages, slots = _checked(pages, pool.shape[0]), _checked(slots, PAGE_TOKENS)
    # The writes are made one by one, so their arithmetic is done beforehand, in vectors.
    keys, values = pinned_copy(key, pool.dtype), pinned_copy(value, pool.dtype)
    written = pinned_copy(pool)

    def place(row: Index, head: Index, first: Index, slot_stride: Index) -> tuple[Index, Index]:
        element = start + head * head_elements + first + trusted(slots[row], PAGE_TOKENS) * slot_stride
        return trusted(pages[row], pool.shape[0]), element

    def key_element(head: Index, row: Index, column: Index) -> tuple[tuple[Index, Index], Value]:
        index = place(row, head, column * PAGE_TOKENS, 1) if transposed else place(row, head, column, key_size)
        return index, keys[row, head, column]

    def value_element(head: Index, row: Index, column: Index) -> tuple[tuple[Index, Index], Value]:
        return place(row, head, key_size * PAGE_TOKENS + column, value_size), values[row, head, column]

    update(written, (heads, rows, key_size), key_element)
    update(written, (heads, rows, value_size), value_element)
    return written


@own_operator("batch_invariant", like=torch.empty_like)
def _batch_invariant(x: Tensor) -> Tensor:
    """Return `x`. An entry that calls this has the generic attention round one query as it does several."""
    return x.clone()


@lowers(torch.ops.opcarve.batch_invariant.default)
def batch_invariant(x: Buffer) -> Buffer:
    current_program().is_batch_invariant = True
    return x


def _like_attention(query: Tensor, *arguments: Any) -> Tensor:
    *_, value_size, _bias, _softcap, _sinks, _slopes = arguments
    return query.new_empty((*query.shape[:2], value_size))


@own_operator("cached_attention", like=_like_attention)
def _cached_attention(
    query: Tensor,
    pool: Tensor,
    page_tables: Tensor,
    sequences: Tensor,
    firsts: Tensor,
    lasts: Tensor,
    offset: int,
    kv_heads: int,
    value_size: int,
    bias: Tensor | None,
    softcap: float,
    sinks: Tensor | None,
    slopes: Tensor | None,
) -> Tensor:
    """Return the attention of each row's scaled query, [rows, heads, size], to its sequence from `firsts` to `lasts`.

    A nonzero `softcap` bounds the scores. Then `bias`, [heads, rows, keys], is added, and no key past its end is seen.
    `sinks` has one more score for each head, which takes a share of the softmax and has no value. `slopes` are
    those of ALiBi: a head's score falls by its slope for each position that the key lies before the row's last.
    """
    rows, heads, key_size = query.shape
    _require_within(sequences, len(page_tables), "a sequence")
    _require_within(lasts, page_tables.shape[1] * PAGE_TOKENS, "a position")
    if bias is not None:
        bias, lasts = bias.expand(heads, rows, -1), lasts.clamp(max=bias.shape[-1] - 1)
    firsts = firsts.clamp(min=0).minimum(lasts)
    layer = layer_of(pool, offset, kv_heads, key_size, value_size, transposed=True)
    result = query.new_zeros(rows, heads, value_size)
    for sequence in sequences.unique():
        (chosen,) = torch.where(sequences == sequence)
        positions = torch.arange(int(firsts[chosen].min()), int(lasts[chosen].max()) + 1)
        pages = page_tables[sequence, positions // PAGE_TOKENS]
        _require_within(pages, len(pool), "a page")
        keys, values = (part[pages, positions % PAGE_TOKENS].to(query.dtype) for part in layer)
        grouped = query[chosen].unflatten(1, (kv_heads, -1))
        scores = torch.einsum("rhgd,khd->hgrk", grouped, keys).flatten(0, 1)
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        if bias is not None:
            scores = scores + bias[:, chosen][..., positions]
        if slopes is not None:
            scores = scores + slopes[:, None, None] * (positions - lasts[chosen, None])
        scores = scores.masked_fill((positions < firsts[chosen, None]) | (positions > lasts[chosen, None]), -math.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(chosen), 1).to(scores.dtype)], -1)
        weights = scores.softmax(-1)[..., : len(positions)].unflatten(0, (kv_heads, -1))
        result[chosen] = torch.einsum("hgrk,khd->rhgd", weights, values).flatten(1, 2)
    return result


def _key_spans(sequences: Buffer, firsts: Buffer, lasts: Buffer, capacity: Index, bias_keys: Index | None) -> Buffer:
    """Return each row's sequence, first key and end of keys, which the kernel can then trust."""

    def element(row: Index, field: Index) -> Value:
        last = count(lookup(lasts[row], capacity, False, origin()))
        if bias_keys is not None:
            last = apply("minimum", last, count(bias_keys - 1))
        first = apply("minimum", apply("maximum", firsts[row], 0), last)
        return where(count(field) < 1, sequences[row], where(count(field) < 2, first, last + 1))

    return compute((sequences.shape[0], 3), element, pinned=True)


@lowers(torch.ops.opcarve.cached_attention.default, dtypes=[torch.float32])
def cached_attention(
    query: Buffer,
    pool: Buffer,
    page_tables: Buffer,
    sequences: Buffer,
    firsts: Buffer,
    lasts: Buffer,
    offset: int,
    kv_heads: int,
    value_size: int,
    bias: Buffer | None,
    softcap: float,
    sinks: Buffer | None,
    slopes: Buffer | None,
) -> Buffer:
    sequences = _checked(sequences, page_tables.shape[0])
    limits = page_tables.shape[1] * PAGE_TOKENS, bias.shape[-1] if bias else None
    spans = shared(
        ("key spans", sequences, firsts, lasts, limits), lambda: _key_spans(sequences, firsts, lasts, *limits)
    )
    start = _stored_offset(offset, kv_heads * (query.shape[2] + value_size) * PAGE_TOKENS, pool)
    sizes: dict[str, Any] = {"kv_heads": kv_heads, "value_size": value_size}
    sinks, slopes = (x and views.convert(x, torch.float32) for x in (sinks, slopes))
    return result_of(
        CachedAttention(query, pool, page_tables, spans, start, bias, sinks, slopes, softcap=softcap, **sizes)
    )
