"""The driver for scaled dot-product attention, with masks, sliding windows and grouped query heads."""

import math
from collections.abc import Sequence

import torch

from opcarve.native import headers
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, current_program
from opcarve.native.ir.index import Index, ceil_divide, interval, maximum, product
from opcarve.native.ir.offsets import unflatten
from opcarve.native.ir.program import JobField, Pointer
from opcarve.native.ir.steps import Attention
from opcarve.native.ir.values import Value, constant, where
from opcarve.native.ir.views import broadcast, move_axis
from opcarve.native.kernels.driver import Driver, adjustment, fit_float32, launch, operand, padded, pointer
from opcarve.native.kernels.matmul.bfloat16 import bfloat16_operand, widening_scratch
from opcarve.native.kernels.normalisation.rows import SOFTMAX_FLOPS

_CONSTANTS = headers.constants("attention_job.h") | headers.constants("attention_bfloat16.h")
_PARTIAL_EXTRAS = 2
"""In attention_single.h, a head's partial sum is followed by its weights' total and its largest score."""


def repeat_for_heads(x: Buffer, batch: Sequence[Index]) -> Buffer:
    """Return an operand broadcast over the batch axes, and repeated for each head in `batch` that it serves."""

    def element(*index: Index) -> Value:
        if x.rank < 3:
            return x[index[-2:]]
        *outer, head, row, column = index
        heads_served = batch[-1] // x.shape[-3]
        return broadcast(x, (*outer, head // heads_served, row, column))

    return compute((*batch, *x.shape[-2:]), element)


def mask_bias(step: Attention, index: Sequence[Index]) -> Value:
    """Return what the mask adds to the scaled score at `index`."""
    entry = broadcast(step.mask, index) if step.mask else constant(True, torch.bool)
    if entry.dtype == torch.bool:
        return where(entry, constant(0, step.dtype()), -math.inf)
    return entry.to(step.dtype())


def _group_size(step: Attention) -> int:
    """Return how many neighbouring heads of the query read the same keys and values."""
    if not step.batch:
        return 1
    kv_heads = [x.shape[-3] if x.rank >= 3 else 1 for x in (step.key, step.value)]
    group_sizes = [step.batch[-1] // heads for heads in kv_heads]
    return math.gcd(*(size if isinstance(size, int) else 1 for size in group_sizes))


def _float_scratch(step: Attention, group: int) -> Index:
    """Return the scratch of attention_rows.h or attention_single.h, or the larger if the rows may call for either."""
    rows, depth = step.query.shape[-2:]
    keys, columns = step.value.shape[-2:]
    packed_head = padded(keys) * (depth + padded(columns))
    rows_scratch = packed_head + _CONSTANTS["OC_ATTENTION_ROWS"] * (padded(keys) + padded(columns))
    min_rows, _ = interval(rows)
    if min_rows > 1 or current_program().is_batch_invariant:
        return rows_scratch
    # Splitting rounds up, so there can be up to twice the tasks that were aimed for.
    partial_sums = 2 * _CONSTANTS["OC_SINGLE_TASKS"] * group * padded(columns + _PARTIAL_EXTRAS)
    single_scratch = group * (padded(keys) + padded(columns + _PARTIAL_EXTRAS)) + partial_sums
    return single_scratch if rows == 1 else maximum(rows_scratch, single_scratch)


def _bfloat16_scratch(step: Attention) -> Index:
    """Return the scratch of attention_bfloat16.h."""
    words = step.query.shape[-1] // 2
    columns = padded(step.value.shape[-1])
    key_run = _CONSTANTS["OC_KEY_RUN"]
    keys = ceil_divide(step.value.shape[-2], key_run) * key_run
    pass_keys = _CONSTANTS["OC_ATTENTION_KEYS"]
    packed_head = keys * (words + columns // 2)
    widening = widening_scratch(maximum(words, pass_keys), pass_keys * maximum(words, columns))
    return packed_head + _CONSTANTS["OC_ATTENTION_ROWS"] * (keys + columns) + widening


def _expand(step: Attention) -> Buffer:
    batch = step.batch
    rows, depth = step.query.shape[-2:]
    keys, columns = step.value.shape[-2:]
    items = product(batch)
    group = _group_size(step)
    groups = (*batch[:-1], batch[-1] // group) if batch else ()
    is_float16 = step.key.dtype == step.value.dtype == torch.float16
    bfloat16_buffers = step.in_bfloat16
    # Keys in bfloat16 cannot take the scale, so the mask's loop applies it, or else the softmax.
    mask_applies_scale = bool(bfloat16_buffers and step.mask)

    def rows_of(heads: Buffer) -> Pointer:
        outer = heads.shape[:-2]
        return pointer((product(outer), heads.shape[-2]), heads, lambda item, row: (*unflatten(item, outer), row, 0))

    def in_memory(heads: Buffer, is_kv: bool) -> Buffer:
        dense_axes = 2 if is_kv and step.adjacent_rows else 1
        if bfloat16_buffers:
            bfloat16_buffers.operands.append(bfloat16_operand(heads))
            return bfloat16_buffers.operands[-1]
        if is_kv and is_float16:
            return compute(heads.shape, lambda *index: heads[index], pinned=True, dense_axes=dense_axes)
        return operand(heads, dense_axes)

    def masked(score: Value, item: Index, row: Index, column: Index) -> Value:
        scaled = score * step.scale if mask_applies_scale else score
        return scaled + mask_bias(step, (*unflatten(item, batch), row, column))

    def place(item: Index, row: Index, column: Index) -> tuple[Index, ...]:
        """Put a row's heads side by side, as the projection that follows reads them."""
        index = unflatten(item, batch)
        return *index[:-1], row, *index[-1:], column

    job: dict[str, JobField] = {
        "keys": keys,
        "depth": depth,
        "group": group,
        "scale": 1.0 if mask_applies_scale else float(step.scale),
        "fully_masked_value": step.fully_masked_value,
        "earliest": -rows if step.earliest is None else step.earliest,
        "latest": keys if step.latest is None else step.latest,
        "adjacent_rows": int(step.adjacent_rows),
        "query": rows_of(in_memory(repeat_for_heads(step.query, batch), is_kv=False)),
        "key": rows_of(in_memory(repeat_for_heads(step.key, groups), is_kv=True)),
        "value": rows_of(in_memory(repeat_for_heads(step.value, groups), is_kv=True)),
    }
    if current_program().is_batch_invariant:
        job["is_batch_invariant"] = 1
    if step.mask:
        job["adjust"] = adjustment((items, rows, keys), masked)
    if bfloat16_buffers:
        driver, header = "bfloat16_attention", "attention_bfloat16.h"
        scratch = _bfloat16_scratch(step)
    else:
        driver = "float16_attention" if is_float16 else "attention"
        header = "attention.h"
        scratch = _float_scratch(step, group)
    result = launch(
        driver,
        grid=(items, rows, columns),
        shape=(*batch[:-1], rows, *batch[-1:], columns),
        place=place,
        job=job,
        scratch=scratch,
        flops=items * rows * keys * (2 * depth + 1 + SOFTMAX_FLOPS + 2 * columns),
        kind="attention",
        headers=[header],
    )
    if bfloat16_buffers:
        bfloat16_buffers.result = result
        result.watched = True
    return move_axis(result, len(batch[:-1]), -2)


DRIVER = Driver(Attention, _expand, lambda step: fit_float32(step.query, step.key, step.value))
