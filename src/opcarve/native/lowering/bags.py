"""The lowering of embedding bags."""

from collections.abc import Callable, Sequence

import torch

from opcarve.native.ir import dtypes, views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, pinned_copy, update
from opcarve.native.ir.data_sizes import checked
from opcarve.native.ir.index import Index
from opcarve.native.ir.values import Value, apply, equal, where
from opcarve.native.lowering.registry import Result, aten, lowers
from opcarve.native.lowering.scans import running_count

_SUM, _MEAN, _MAX = range(3)


def _histogram(bins: Index, items: Index, bin_of: Callable[[Index], Index]) -> Buffer:
    """Return how many of the items fall in each bin."""
    counts = pinned_copy(views.filled((bins,), 0, torch.int64))
    update(counts, (items,), lambda item: ((bin_of(item),), counts[bin_of(item)] + 1))
    return counts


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
    """Only the first result is computed. The other three exist for the backward pass."""
    bags, width = out.shape
    dtype = dtypes.computed_in(out.dtype)
    starts_at = _histogram(ids.count + 1, bags, lambda bag: checked(offsets[bag], ids.count + 1))
    bags_so_far = running_count(starts_at)

    def bag_of(item: Index) -> Index:
        """Padding goes to a spare bag after the last."""
        return checked(where(equal(ids[item].to(torch.int64), padding), bags, bags_so_far[item] - 1), bags + 1)

    bag_sizes = _histogram(bags + 1, ids.count, bag_of)
    totals = pinned_copy(views.filled((bags + 1, width), -torch.inf if mode == _MAX else 0, dtype))

    def accumulate(item: Index, column: Index) -> tuple[Sequence[Index], Value]:
        value = table[checked(ids[item], table.shape[0]), column].to(dtype)
        if weights:
            value = value * weights[item].to(dtype)
        target = bag_of(item), column
        return target, apply("maximum" if mode == _MAX else "add", totals[target], value)

    update(totals, (ids.count, width), accumulate)

    def element(bag: Index, column: Index) -> Value:
        value = totals[bag, column] / bag_sizes[bag].to(dtype) if mode == _MEAN else totals[bag, column]
        return where(bag_sizes[bag] > 0, value, 0)

    return [compute(out.shape, element), None, None, None]
