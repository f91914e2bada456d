"""The driver for attention over a paged KV cache (cached_attention.h)."""

import math

import torch

from opcarve.common.records.verdicts import Site
from opcarve.native import headers
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import Index
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.lookups import lookup, trusted
from opcarve.native.ir.origins import Origin
from opcarve.native.ir.program import JobField
from opcarve.native.ir.steps import CachedAttention
from opcarve.native.ir.values import Value, apply, count
from opcarve.native.ir.views import broadcast
from opcarve.native.kernels.driver import Driver, adjustment, launch, matrix_pointer, operand, pointer
from opcarve.native.kernels.normalisation.rows import SOFTMAX_FLOPS

_CONSTANTS = headers.constants("cached_attention.h")
_PAGE_TOKENS = _CONSTANTS["OC_PAGE_TOKENS"]
_ANY_LAYER = Origin("opcarve::cached_attention", Site(None, None, ""))
"""A page that is out of range is no layer's fault, so they all share one message."""


def _scratch(group: int, columns: int) -> int:
    """Return the floats of one block's scores, and of the partial softmaxes that go with them."""
    queries = max(_CONSTANTS["OC_BLOCK_QUERIES"], group)
    partial_floats = PANEL + math.ceil(columns / _PAGE_TOKENS) * _PAGE_TOKENS
    partials = max(2 * queries, _CONSTANTS["OC_SHARED_PARTIALS"])
    return queries * _CONSTANTS["OC_SEGMENT_KEYS"] + partials * partial_floats


def _expand(step: CachedAttention) -> Buffer:
    rows, heads, depth = step.query.shape
    assert isinstance(heads, int)
    group = heads // step.kv_heads
    table_count, table_length = step.page_tables.shape

    def page(row: Index, number: Index) -> tuple[Index, Index]:
        entry = step.page_tables[trusted(step.spans[row, 0], table_count), number]
        return lookup(entry, step.pool.shape[0], False, _ANY_LAYER), trusted(step.offset[0], step.pool.shape[1])

    def adjusted(score: Value, head: Index, row: Index, key: Index) -> Value:
        if step.softcap:
            score = apply("tanh", score / step.softcap) * step.softcap
        if step.bias:
            score += broadcast(step.bias, (head, row, key))
        if step.slopes:  # Positions are exact in float32, in which the difference takes vectors.
            score += step.slopes[head] * (count(key + 1).to(torch.float32) - step.spans[row, 2].to(torch.float32))
        return score

    job: dict[str, JobField] = {
        "depth": depth,
        "group": group,
        "element_bytes": step.pool.dtype.itemsize,
        "tiles": "oc_cached_float16_tiles" if step.pool.dtype == torch.float16 else "oc_cached_float32_tiles",
        "query": pointer((heads, rows), operand(step.query), lambda head, row: (row, head, 0)),
        "page": pointer((rows, table_length), step.pool, page),
        "spans": matrix_pointer(1, step.spans),
    }
    if step.sinks:
        job["sinks"] = matrix_pointer(heads, operand(step.sinks))
    if step.softcap or step.bias or step.slopes:
        keys = step.bias.shape[-1] if step.bias else table_length * _PAGE_TOKENS
        job["adjust"] = adjustment((heads, rows, keys), adjusted)
    return launch(
        "cached_attention",
        grid=(heads, rows, step.value_size),
        shape=step.shape(),
        place=lambda head, row, column: (row, head, column),
        job=job,
        scratch=_scratch(group, step.value_size),
        # How many keys a row sees is in the data, so each is counted as seeing one page.
        flops=heads * rows * _PAGE_TOKENS * (2 * depth + SOFTMAX_FLOPS + 2 * step.value_size),
        kind="attention",
    )


DRIVER = Driver(CachedAttention, _expand)
