"""Scaled dot-product attention, a few query rows at a time."""

import math
from collections.abc import Sequence

import torch

from opcarve.native import headers
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute
from opcarve.native.ir.index import Index, product, unflatten
from opcarve.native.ir.program import Pointer, Setting
from opcarve.native.ir.steps import Attention
from opcarve.native.ir.values import Value, constant, where
from opcarve.native.ir.views import broadcast, move_axis
from opcarve.native.kernels.driver import Driver, adjustment, fit_float32, launch, operand, padded, pointer
from opcarve.native.kernels.rows import SOFTMAX_FLOPS

_C = headers.constants("attention.h")


def for_each_head(x: Buffer, batch: Sequence[Index]) -> Buffer:
    """An operand broadcast over the batch axes, and repeated for each of the query's heads that it serves."""

    def element(*index: Index) -> Value:
        if x.rank < 3:
            return x[index[-2:]]
        return broadcast(x, (*index[:-3], index[-3] // (batch[-1] // x.shape[-3]), *index[-2:]))

    return compute((*batch, *x.shape[-2:]), element)


def bias(step: Attention, index: Sequence[Index]) -> Value:
    """What the mask adds to the scaled score at `index`."""
    entry = broadcast(step.mask, index) if step.mask else constant(True, torch.bool)
    return where(entry, constant(0, step.dtype()), -math.inf) if entry.dtype == torch.bool else entry.to(step.dtype())


def _expand(step: Attention) -> Buffer:
    batch, (rows, depth), (keys, columns) = step.batch, step.query.shape[-2:], step.value.shape[-2:]
    items = product(batch)

    def rows_of(x: Buffer) -> Pointer:
        heads = operand(for_each_head(x, batch))
        return pointer((items, x.shape[-2]), heads, lambda item, row: (*unflatten(item, batch), row, 0))

    def masked(score: Value, item: Index, row: Index, column: Index) -> Value:
        return score + bias(step, (*unflatten(item, batch), row, column))

    def place(item: Index, row: Index, column: Index) -> tuple[Index, ...]:
        """A row's heads lie side by side, as the projection that follows reads them."""
        index = unflatten(item, batch)
        return *index[:-1], row, *index[-1:], column

    job: dict[str, Setting] = {"keys": keys, "depth": depth, "scale": float(step.scale), "causal": int(step.causal)}
    job |= {"query": rows_of(step.query), "key": rows_of(step.key), "value": rows_of(step.value)}
    if step.mask:
        job["adjust"] = adjustment((items, rows, keys), masked)
    packed_head = padded(keys) * (depth + padded(columns))
    scores_and_sums = _C["OC_ATTENTION_ROWS"] * (padded(keys) + padded(columns))
    result = launch(
        "attention",
        grid=(items, rows, columns),
        shape=(*batch[:-1], rows, *batch[-1:], columns),
        place=place,
        job=job,
        scratch=packed_head + scores_and_sums,
        flops=items * rows * keys * (2 * depth + 1 + SOFTMAX_FLOPS + 2 * columns),
    )
    return move_axis(result, len(batch[:-1]), -2)


DRIVER = Driver(Attention, _expand, lambda step: fit_float32(step.query, step.key, step.value))
