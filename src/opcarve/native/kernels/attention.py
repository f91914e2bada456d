"""Scaled dot-product attention, a few query rows at a time (csrc/attention.h)."""

from collections.abc import Callable, Sequence

from opcarve.native.ir.index import Index, product, unflatten
from opcarve.native.ir.program import Buffer, Pointer
from opcarve.native.ir.values import Value
from opcarve.native.ir.views import move_axis
from opcarve.native.kernels.tiles import adjustment, launch, operand, padded, pointer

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
    # A row's heads lie side by side, as the projection that follows reads them.
    outer = batch[:-1]

    def place(item: Index, row: Index, column: Index) -> tuple[Index, ...]:
        index = unflatten(item, batch)
        return *index[:-1], row, *index[-1:], column

    result = launch(
        "attention",
        (items, rows, columns),
        (*outer, rows, *batch[-1:], columns),
        place,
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
    return move_axis(result, len(outer), -2)
