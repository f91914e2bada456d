"""Scaled dot-product attention, a few query rows at a time (csrc/attention.h)."""

from collections.abc import Callable, Sequence

from opcarve.native.index import Index, product, unflatten
from opcarve.native.ir import Buffer, Pointer
from opcarve.native.kernels.tiles import adjustment, launch, operand, padded, pointer
from opcarve.native.values import Value

ROWS = 24
"""OC_ATTENTION_ROWS."""


def attention(
    query: Buffer,
    key: Buffer,
    value: Buffer,
    bias: Callable[[Sequence[Index]], Value] | None,
    scale: float,
    causal: bool,
) -> Buffer:
    """The three operands have equal batch axes. `bias(index)` is added to the scaled score at `index`."""
    *batch, rows, depth = query.shape
    keys, columns = value.shape[-2:]
    items = product(batch)

    def rows_of(x: Buffer) -> Pointer:
        return pointer((items, x.shape[-2]), operand(x), lambda item, row: (*unflatten(item, batch), row, 0))

    masking = {}
    if bias is not None:
        masking["adjust"] = adjustment(
            (items, rows, keys), lambda score, item, row, column: score + bias((*unflatten(item, batch), row, column))
        )
    return launch(
        "attention",
        (items, rows, columns),
        (*batch, rows, columns),
        lambda item, row, column: (*unflatten(item, batch), row, column),
        padded(keys) * (depth + padded(columns) + ROWS) + ROWS * padded(columns),
        keys=keys,
        depth=depth,
        scale=float(scale),
        causal=int(causal),
        query=rows_of(query),
        key=rows_of(key),
        value=rows_of(value),
        **masking,
    )
