"""Scaled dot-product attention, a few query rows at a time."""

import math
from collections.abc import Sequence

import torch

from opcarve.native import headers
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute
from opcarve.native.ir.index import Index, ceil_divide, interval, maximum, product, unflatten
from opcarve.native.ir.program import JobField, Pointer
from opcarve.native.ir.steps import Attention
from opcarve.native.ir.values import Value, constant, where
from opcarve.native.ir.views import broadcast, move_axis
from opcarve.native.kernels.driver import Driver, adjustment, fit_float32, launch, operand, padded, pointer
from opcarve.native.kernels.matmul.bfloat16 import bfloat16_operand, widening_scratch
from opcarve.native.kernels.normalisation.rows import SOFTMAX_FLOPS

_C = headers.constants("attention_job.h") | headers.constants("attention_bfloat16.h")


def for_each_head(x: Buffer, batch: Sequence[Index]) -> Buffer:
    """An operand broadcast over the batch axes, and repeated for each of the heads in `batch` that it serves."""

    def element(*index: Index) -> Value:
        if x.rank < 3:
            return x[index[-2:]]
        return broadcast(x, (*index[:-3], index[-3] // (batch[-1] // x.shape[-3]), *index[-2:]))

    return compute((*batch, *x.shape[-2:]), element)


def bias(step: Attention, index: Sequence[Index]) -> Value:
    """What the mask adds to the scaled score at `index`."""
    entry = broadcast(step.mask, index) if step.mask else constant(True, torch.bool)
    return where(entry, constant(0, step.dtype()), -math.inf) if entry.dtype == torch.bool else entry.to(step.dtype())


def _group_size(step: Attention) -> int:
    """How many neighbouring heads of the query read the same keys and values."""
    if not step.batch:
        return 1
    served = [step.batch[-1] // (x.shape[-3] if x.rank >= 3 else 1) for x in (step.key, step.value)]
    return math.gcd(*(each if isinstance(each, int) else 1 for each in served))


def _scratch(step: Attention, group: int) -> Index:
    """The larger of what attention_rows.h and attention_single.h lay out."""
    (rows, depth), (keys, columns) = step.query.shape[-2:], step.value.shape[-2:]
    packed_head = padded(keys) * (depth + padded(columns))
    for_rows = packed_head + _C["OC_ATTENTION_ROWS"] * (padded(keys) + padded(columns))
    if interval(rows)[0] > 1:
        return for_rows
    partial_sums = 2 * _C["OC_SINGLE_TASKS"] * group * padded(columns + 2)
    for_single = group * (padded(keys) + padded(columns + 2)) + partial_sums
    return for_single if rows == 1 else maximum(for_rows, for_single)


def _bfloat16_scratch(step: Attention) -> Index:
    """What attention_bfloat16.h lays out."""
    words, columns = step.query.shape[-1] // 2, padded(step.value.shape[-1])
    keys, pass_keys = ceil_divide(step.value.shape[-2], _C["OC_KEY_RUN"]) * _C["OC_KEY_RUN"], _C["OC_ATTENTION_KEYS"]
    packed_head = keys * (words + columns // 2)
    widening = widening_scratch(maximum(words, pass_keys), pass_keys * maximum(words, columns))
    return packed_head + _C["OC_ATTENTION_ROWS"] * (keys + columns) + widening


def _expand(step: Attention) -> Buffer:
    batch, (rows, depth), (keys, columns) = step.batch, step.query.shape[-2:], step.value.shape[-2:]
    items, group = product(batch), _group_size(step)
    groups = (*batch[:-1], batch[-1] // group) if batch else ()
    is_half = step.key.dtype == step.value.dtype == torch.float16
    rounded = step.in_bfloat16
    # Keys in bfloat16 cannot take the scale, so the mask's loop applies it, or else the softmax.
    scale_with_mask = bool(rounded and step.mask)

    def rows_of(heads: Buffer) -> Pointer:
        outer = heads.shape[:-2]
        return pointer((product(outer), heads.shape[-2]), heads, lambda item, row: (*unflatten(item, outer), row, 0))

    def in_memory(heads: Buffer, is_cached: bool) -> Buffer:
        dense_axes = 2 if is_cached and step.adjacent_rows else 1
        if rounded:
            rounded.operands.append(bfloat16_operand(heads))
            return rounded.operands[-1]
        if is_cached and is_half:
            return compute(heads.shape, lambda *index: heads[index], pinned=True, dense_axes=dense_axes)
        return operand(heads, dense_axes)

    def masked(score: Value, item: Index, row: Index, column: Index) -> Value:
        return (score * step.scale if scale_with_mask else score) + bias(step, (*unflatten(item, batch), row, column))

    def place(item: Index, row: Index, column: Index) -> tuple[Index, ...]:
        """A row's heads lie side by side, as the projection that follows reads them."""
        index = unflatten(item, batch)
        return *index[:-1], row, *index[-1:], column

    job: dict[str, JobField] = {
        "keys": keys,
        "depth": depth,
        "group": group,
        "scale": 1.0 if scale_with_mask else float(step.scale),
        "fully_masked_value": step.fully_masked_value,
        "earliest": -rows if step.earliest is None else step.earliest,
        "latest": keys if step.latest is None else step.latest,
        "adjacent_rows": int(step.adjacent_rows),
        "query": rows_of(in_memory(for_each_head(step.query, batch), is_cached=False)),
        "key": rows_of(in_memory(for_each_head(step.key, groups), is_cached=True)),
        "value": rows_of(in_memory(for_each_head(step.value, groups), is_cached=True)),
    }
    if step.mask:
        job["adjust"] = adjustment((items, rows, keys), masked)
    result = launch(
        "bfloat16_attention" if rounded else "float16_attention" if is_half else "attention",
        grid=(items, rows, columns),
        shape=(*batch[:-1], rows, *batch[-1:], columns),
        place=place,
        job=job,
        scratch=_bfloat16_scratch(step) if rounded else _scratch(step, group),
        flops=items * rows * keys * (2 * depth + 1 + SOFTMAX_FLOPS + 2 * columns),
        kind="attention",
        headers=["attention_bfloat16.h" if rounded else "attention.h"],
    )
    if rounded:
        rounded.result, result.watched = result, True
    return move_axis(result, len(batch[:-1]), -2)


DRIVER = Driver(Attention, _expand, lambda step: fit_float32(step.query, step.key, step.value))
