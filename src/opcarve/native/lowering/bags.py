"""Embedding bags."""

from collections.abc import Sequence

import torch

from opcarve.native.ir import dtypes, views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, pinned_copy, update
from opcarve.native.ir.index import Index
from opcarve.native.ir.values import Value, apply, equal, where
from opcarve.native.lowering.indexing import checked
from opcarve.native.lowering.reductions import cumsum
from opcarve.native.lowering.registry import Result, aten, lowers

_SUM, _MEAN, _MAX = range(3)


@lowers(aten._embedding_bag.default, aten._embedding_bag_forward_only.default, dtypes=dtypes.FLOATS)
def embedding_bag(
    table: Buffer,
    ids: Buffer,
    offsets: Buffer,
    _by_frequency: bool,
    mode: int,
    _sparse: bool,
    weights: Buffer | None,
    _has_last_offset: bool,
    padding: int,
    *,
    out: Result,
) -> list[Buffer | None]:
    """The other three results exist for the backward pass."""
    (bags, width), dtype = out.shape, dtypes.computed_in(out.dtype)
    starts = pinned_copy(views.filled((ids.count + 1,), 0, torch.int64))
    update(starts, (bags,), lambda bag: ((at := checked(offsets[bag], ids.count + 1),), starts[at] + 1))
    started = cumsum(starts, 0, out=Result(starts.shape, torch.int64))

    def bag_of(item: Index) -> Index:
        """Padding goes to a spare bag after the last."""
        return checked(where(equal(ids[item].to(torch.int64), padding), bags, started[item] - 1), bags + 1)

    counts = pinned_copy(views.filled((bags + 1,), 0, torch.int64))
    update(counts, ids.shape, lambda item: ((bag_of(item),), counts[bag_of(item)] + 1))
    totals = pinned_copy(views.filled((bags + 1, width), -torch.inf if mode == _MAX else 0, dtype))

    def gather(item: Index, column: Index) -> tuple[Sequence[Index], Value]:
        value = table[checked(ids[item], table.shape[0]), column].to(dtype)
        value = value * weights[item].to(dtype) if weights else value
        return (bag_of(item), column), apply("maximum" if mode == _MAX else "add", totals[bag_of(item), column], value)

    update(totals, (ids.count, width), gather)

    def element(bag: Index, column: Index) -> Value:
        total = totals[bag, column]
        return where(counts[bag] > 0, total / counts[bag].to(dtype) if mode == _MEAN else total, 0)

    return [compute(out.shape, element), None, None, None]
